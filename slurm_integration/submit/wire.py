"""What passes between `job_submit.lua` and the submit process, over a connection that stays open.

A request is its length in bytes, a newline, then names and values separated by NUL. The reply is
one line of `name=value` edits separated by tabs.
"""

from collections.abc import Mapping
from io import BufferedIOBase
from pathlib import Path

from gputrim.common.config.root import Config
from gputrim.common.report.text import printable

# The controller waits while a script is read, so a job with a longer one passes unchanged.
MAX_REQUEST_BYTES = 64 * 1024

Fields = Mapping[str, str]


def socket_path(config: Config) -> Path:
    return config.run_dir / "submit.sock"


def read_request(stream: BufferedIOBase) -> Fields | None:
    """None once the controller has hung up. Raises ValueError for what is no request."""
    if not (header := stream.readline(10)):
        return None
    if not 0 < (length := int(header)) <= MAX_REQUEST_BYTES:
        raise ValueError(f"a request of {length} bytes")
    if len(body := stream.read(length)) < length:
        return None
    parts = body.decode(errors="backslashreplace").split("\0")
    return dict(zip(parts[::2], parts[1::2], strict=True))


def format_reply(edits: Fields) -> bytes:
    line = "\t".join(
        f"{name}={value if value.isprintable() else printable(value)}"
        for name, value in edits.items()
    )
    return f"{line}\n".encode()
