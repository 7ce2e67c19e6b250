"""What passes between `job_submit.lua` and the submit process, one exchange a connection.

A request is its length in bytes, a newline, then names and values separated by NUL. The reply is
one line of `name=value` edits separated by tabs.
"""

from collections.abc import Mapping
from pathlib import Path

from gputrim.common.config.root import Config
from gputrim.common.report.text import printable

# The controller waits while a script is read, so a job with a longer one passes unchanged.
MAX_REQUEST_BYTES = 64 * 1024

Fields = Mapping[str, str]


def socket_path(config: Config) -> Path:
    return config.run_dir / "submit.sock"


def parse_request(received: bytes) -> Fields | None:
    """None until all of it has arrived. Raises ValueError for what can never be a request."""
    header, newline, body = received.partition(b"\n")
    length = int(header[:10])
    if not 0 < length <= MAX_REQUEST_BYTES:
        raise ValueError(f"a request of {length} bytes")
    if not newline or len(body) < length:
        return None
    parts = body.decode(errors="backslashreplace").split("\0")
    return dict(zip(parts[::2], parts[1::2], strict=True))


def format_reply(edits: Fields) -> bytes:
    line = "\t".join(f"{name}={printable(value)}" for name, value in edits.items())
    return f"{line}\n".encode()
