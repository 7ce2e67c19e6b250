"""A file system that a test can really fill. Mounting it takes root, or `scripts/offline`."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def small_disk(size_mib=64):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["mount", "-ttmpfs", f"-osize={size_mib}m", "small", folder], check=True)
        try:
            yield Path(folder)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def filled(disk):
    """It shrinks to what it holds, so that not a byte can be added."""
    space = os.statvfs(disk)

    def resize(blocks):
        options = f"-oremount,size={blocks * space.f_frsize}"
        return subprocess.run(["mount", options, disk], capture_output=True).returncode == 0

    while not resize((now := os.statvfs(disk)).f_blocks - now.f_bfree):
        pass  # something was written meanwhile
    try:
        yield
    finally:
        assert resize(space.f_blocks)
