"""Prints the folder that switches gputrim's hook on when it is on PYTHONPATH."""

from pathlib import Path

from gputrim import plugins

HOOK_DIR = Path(plugins.__file__).parent / "ray_hook"

if __name__ == "__main__":
    print(HOOK_DIR)
