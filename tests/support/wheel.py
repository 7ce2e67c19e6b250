"""The project as users get it: built into a wheel, and installed outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from gputrim.ray_integration.autoscaler.wheel import PACKAGES

ROOT = Path(__file__).resolve().parents[2]


def install_wheel(folder):
    """Returns the wheel, and the `gputrim` of a new environment that borrows only libraries."""
    source, environment = folder / "source", folder / "environment"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source]
    subprocess.run(build, check=True, capture_output=True)
    shutil.rmtree(source)
    (wheel,) = folder.glob("*.whl")
    venv.create(environment, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    subprocess.run(
        [*pip, "install", "--no-deps", "--no-index", wheel], check=True, capture_output=True
    )
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return wheel, environment / "bin/gputrim"
