"""The site's secret for workload hashes, without which a hash could confirm a guessed script."""

import os
import secrets
import tempfile
from contextlib import suppress

from gputrim.common.config.root import Config
from gputrim.common.errors import GputrimError


def hash_key(config: Config) -> bytes:
    path = config.state_dir / "hash.key"
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # Linked into place when whole, so that two first users end up with the same key.
            with tempfile.NamedTemporaryFile(dir=path.parent) as draft, suppress(FileExistsError):
                draft.write(secrets.token_bytes(32))
                draft.flush()
                os.fsync(draft.fileno())
                os.link(draft.name, path)
        return path.read_bytes()
    except OSError as error:
        raise GputrimError(f"cannot use the hash key {path}: {error.strerror}") from error
