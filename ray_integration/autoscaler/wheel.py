"""Packs the installed gputrim as a wheel, so that nodes run the very code that `ray up` does."""

import base64
import hashlib
import importlib
import io
import zipfile
from importlib.metadata import distribution
from pathlib import Path

PACKAGES = (
    "cli",
    "common",
    "plugins",
    "progress",
    "ray_integration",
    "sandbox",
    "slurm_integration",
)
_WHEEL = b"Wheel-Version: 1.0\nGenerator: gputrim\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def wheel_name() -> str:
    return f"gputrim-{distribution('gputrim').version}-py3-none-any.whl"


def wheel_bytes() -> bytes:
    """The same for the same code, so that Ray does not set nodes up again for nothing."""
    files = {}
    for package in PACKAGES:
        folder = Path(importlib.import_module(f"gputrim.{package}").__path__[0])
        for path in sorted(folder.rglob("*")):
            if path.is_file() and path.suffix != ".pyc":
                files[f"gputrim/{package}/{path.relative_to(folder).as_posix()}"] = (
                    path.read_bytes()
                )
    installed = distribution("gputrim")
    info = f"gputrim-{installed.version}.dist-info"
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        files[f"{info}/{name}"] = (installed.read_text(name) or "").encode()
    files[f"{info}/WHEEL"] = _WHEEL
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()

    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
