"""Runs a command so that it can change no file and reach no network. The kernel enforces both.

Run as `python -I isolation.py REPORT_DIR SCRATCH_MIB COMMAND...`; it needs only the standard
library. Every mount turns read-only. The folders that programs write to get an overlay whose
changes land in capped memory, and vanish. Landlock then closes devices and pipes, which read-only
mounts leave open, and a system call filter closes the sockets that a network namespace does not.
"""

import ctypes
import errno
import fcntl
import os
import platform
import re
import signal
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

# Left in the report folder, with the cause, when the command was not run.
UNAVAILABLE_FILE = "isolation-unavailable"

_SHARED_MEMORY = Path("/dev/shm")
REPORTS_INSIDE = _SHARED_MEMORY / "gputrim-reports"
_WRITABLE_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")

_NEW_MOUNTS, _NEW_IPC, _NEW_USERS, _NEW_PIDS, _NEW_NET = 1 << 17, 1 << 27, 1 << 28, 1 << 29, 1 << 30
_MS_RDONLY, _MS_NOSUID, _MS_NODEV, _MS_NOEXEC, _MS_BIND = 1, 2, 4, 8, 1 << 12
_MS_REC, _MS_PRIVATE = 1 << 14, 1 << 18
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000
_PR_SET_PDEATHSIG, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 1, 22, 38
_CAP_DAC_OVERRIDE = 1
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_IO_URING_SETUP, _MOUNT_SETATTR = 425, 442
_LANDLOCK_CREATE, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT = 444, 445, 446
_LANDLOCK_WRITE_FILE, _LANDLOCK_REMOVE_AND_MAKE, _LANDLOCK_REFER = 1 << 1, 0x1FF0, 1 << 13
# The audit architecture, and the numbers of socket() and socketpair().
_ARCHITECTURES = {"x86_64": (0xC000003E, 41, 53), "aarch64": (0xC00000B7, 198, 199)}

_libc = ctypes.CDLL(None, use_errno=True)


class UnavailableError(Exception):
    pass


@contextmanager
def _needing(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(f"{what} ({error.strerror})") from error


def _call(function: str, *args: object) -> int:
    converted = (ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args)
    result: int = getattr(_libc, function)(*converted)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _mount(source: str, target: Path, kind: str, flags: int, options: str = "") -> None:
    _call("mount", source.encode(), bytes(target), kind.encode(), flags, options.encode())


def _set_read_only(path: Path, read_only: bool) -> None:
    change = struct.pack("4Q", read_only, not read_only, 0, 0)
    _call("syscall", _MOUNT_SETATTR, _AT_FDCWD, bytes(path), _AT_RECURSIVE, change, len(change))


def _enter_namespaces() -> None:
    namespaces = _NEW_MOUNTS | _NEW_IPC | _NEW_PIDS | _NEW_NET
    user, group = os.geteuid(), os.getegid()
    if user == 0:
        # In a user namespace root could no longer read other users' files.
        with suppress(PermissionError):
            _call("unshare", namespaces)
            return
    _call("unshare", namespaces | _NEW_USERS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def mount_points(mountinfo: bytes) -> list[Path]:
    """The kernel writes a space, tab, newline or backslash in a name as three octal digits."""
    names = (line.split(b" ")[4] for line in mountinfo.split(b"\n") if line)
    escape = re.compile(rb"\\([0-3][0-7]{2})")
    return [Path(os.fsdecode(escape.sub(lambda m: bytes([int(m[1], 8)]), name))) for name in names]


def _folders_to_overlay(working_dir: Path) -> list[Path]:
    """Outermost first. An overlay would hide mounts below it, so such a folder stays read-only."""
    home = os.environ.get("HOME")
    named = [os.environ.get(name) for name in ("TMPDIR", "XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME")]
    wanted = [working_dir, "/tmp", "/var/tmp", home, home and Path(home, ".cache"), *named]
    folders = {Path(name).resolve() for name in wanted if name and os.path.isdir(name)}  # noqa: PTH112
    points = mount_points(Path("/proc/self/mountinfo").read_bytes())
    return sorted(
        folder
        for folder in folders
        if not folder.is_relative_to(_SHARED_MEMORY)
        and not any(folder in point.parents for point in points)
    )


def _protect_files(report_dir: Path, scratch_mib: int) -> list[Path]:
    """Returns the folders that may be written to."""
    working_dir = Path.cwd()
    if working_dir.is_relative_to(_SHARED_MEMORY):
        raise UnavailableError(f"a working directory outside {_SHARED_MEMORY}")
    with _needing("read-only mounts, of Linux 5.12 or later"):
        _mount("none", Path("/"), "", _MS_REC | _MS_PRIVATE)
        _set_read_only(Path("/"), True)
        _mount("proc", Path("/proc"), "proc", _MS_RDONLY | _MS_NOSUID | _MS_NODEV | _MS_NOEXEC)
    with _needing("scratch space"):
        # Opened first, because one overlay may cover the way to the next folder.
        folders = {path: os.open(path, os.O_PATH) for path in _folders_to_overlay(working_dir)}
        reports = os.open(report_dir, os.O_PATH)
        _mount("tmpfs", _SHARED_MEMORY, "tmpfs", _MS_NOSUID | _MS_NODEV, f"size={scratch_mib}m")
        writable = [_SHARED_MEMORY]
        for folder, descriptor in folders.items():
            layers = _SHARED_MEMORY / f".layers{descriptor}"
            (layers / "work").mkdir(parents=True)
            (layers / "upper").mkdir()
            options = (
                f"lowerdir=/proc/self/fd/{descriptor},upperdir={layers}/upper,workdir={layers}/work"
            )
            with suppress(OSError):  # Not every file system takes an overlay; it stays read-only.
                _mount("overlay", folder, "overlay", _MS_NOSUID | _MS_NODEV, options + ",userxattr")
                writable.append(folder)
            os.close(descriptor)
        REPORTS_INSIDE.mkdir()
        _mount(f"/proc/self/fd/{reports}", REPORTS_INSIDE, "", _MS_BIND)
        _set_read_only(REPORTS_INSIDE, False)
        os.close(reports)
        os.chdir(working_dir)
    return writable


def _allow_writes_only_in(folders: list[Path]) -> None:
    version = _call("syscall", _LANDLOCK_CREATE, None, 0, 1)
    writes = _LANDLOCK_WRITE_FILE | _LANDLOCK_REMOVE_AND_MAKE | (_LANDLOCK_REFER * (version > 1))
    rules = _call("syscall", _LANDLOCK_CREATE, struct.pack("Q", writes), 8, 0)
    allowed = dict.fromkeys(folders, writes)
    allowed |= {Path(name): _LANDLOCK_WRITE_FILE for name in _WRITABLE_DEVICES}
    for path, access in allowed.items():
        with suppress(FileNotFoundError):
            descriptor = os.open(path, os.O_PATH)
            _call(
                "syscall", _LANDLOCK_ADD_RULE, rules, 1, struct.pack("=Qi", access, descriptor), 0
            )
            os.close(descriptor)
    _call("syscall", _LANDLOCK_RESTRICT, rules, 0)
    os.close(rules)


def _allow_only_namespaced_sockets() -> None:
    """Unix sockets lead to the machine's daemons, and vsock to its host, from any namespace."""
    if platform.machine() not in _ARCHITECTURES:
        raise UnavailableError(f"an x86-64 or ARM64 processor, not {platform.machine()}")
    architecture, socket_call, pair_call = _ARCHITECTURES[platform.machine()]
    load, mask, if_equal, if_at_least, answer = 0x20, 0x54, 0x15, 0x35, 0x06
    # Code, operand, and where to go when a test holds and when it does not.
    program = {
        "start": (load, 4, None, None),
        "native": (if_equal, architecture, None, "deny"),
        "call": (load, 0, None, None),
        "x32": (if_at_least, 1 << 30, "deny", None),
        "io_uring": (if_equal, _IO_URING_SETUP, "deny", None),
        "pair": (if_equal, pair_call, "type", None),
        "socket": (if_equal, socket_call, None, "allow"),
        "family": (load, 16, None, None),
        "ipv4": (if_equal, socket.AF_INET, "allow", None),
        "ipv6": (if_equal, socket.AF_INET6, "allow", None),
        "netlink": (if_equal, socket.AF_NETLINK, "allow", "deny"),
        "type": (load, 24, None, None),
        "without flags": (mask, 0xF, None, None),
        "stream": (if_equal, socket.SOCK_STREAM, "allow", "deny"),
        "deny": (answer, 0x50000 | errno.EACCES, None, None),
        "allow": (answer, 0x7FFF0000, None, None),
    }
    labels = list(program)
    code = b"".join(
        struct.pack(
            "HBBI", action, *(labels.index(to) - at - 1 if to else 0 for to in jumps), operand
        )
        for at, (action, operand, *jumps) in enumerate(program.values())
    )
    buffer = ctypes.create_string_buffer(code)
    header = struct.pack("HP", len(program), ctypes.addressof(buffer))
    _call("prctl", _PR_SET_SECCOMP, 2, header, 0, 0)


def _drop_privileges() -> None:
    """Root may still read every file, but can no longer undo a mount."""
    kept = 1 << _CAP_DAC_OVERRIDE if os.geteuid() == 0 else 0
    header = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))
    held = ctypes.create_string_buffer(24)
    _call("capget", header, held)
    kept &= struct.unpack_from("I", held)[0]
    _call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def _fork_and_wait() -> None:
    """Returns in the child. The parent reaps orphans, and ends as the child does."""
    child = os.fork()
    if not child:
        _die_with_parent()
        return
    while (ended := os.wait())[0] != child:
        pass
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(status if status >= 0 else 128 - status)


def _die_with_parent() -> None:
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def _isolate(report_dir: Path, scratch_mib: int) -> None:
    with _needing("user, mount and network namespaces"):
        _die_with_parent()
        _enter_namespaces()
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        _fork_and_wait()  # The child is PID 1: when it ends, the kernel ends all that it started.
    writable = _protect_files(report_dir, scratch_mib)
    with _needing("the right to give up privileges"):
        _drop_privileges()
    with _needing("Landlock, of Linux 5.13 or later"):
        _allow_writes_only_in(writable)
    with _needing("system call filters"):
        _allow_only_namespaced_sockets()


def main(report_dir: Path, scratch_mib: int, command: list[str]) -> NoReturn:
    # Opened before the namespaces, and so through a mount that stays writable.
    with (report_dir / UNAVAILABLE_FILE).open("w") as cause:
        try:
            _isolate(report_dir, scratch_mib)
        except UnavailableError as error:
            cause.write(str(error))
            sys.exit(1)
    (REPORTS_INSIDE / UNAVAILABLE_FILE).unlink()
    _fork_and_wait()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
