import subprocess
import sys
import zipfile

import pytest

from gputrim.cli.main import COMMANDS
from gputrim.ray_integration.autoscaler.wheel import PACKAGES
from support.wheel import ROOT, install_wheel


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return install_wheel(tmp_path_factory.mktemp("wheel"))


def test_the_wheel_holds_every_file_under_one_name_and_nothing_else(installed):
    source = {
        f"gputrim/{path.relative_to(ROOT)}"
        for folder in PACKAGES
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(installed[0]) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == source


def test_outside_the_checkout_slurm_install_finds_its_files(installed, tmp_path):
    (tmp_path / "slurm.conf").write_text("ClusterName=test\n")
    config = tmp_path / "gputrim.toml"
    config.write_text(f'state_dir = "{tmp_path}"\n[slurm]\nconf = "{tmp_path}/slurm.conf"')
    command = [installed[1], "slurm", "install", "--dry-run", "--config", config]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "job_submit.lua" in result.stdout


def test_help_imports_no_heavy_library():
    code = "import sys, gputrim.cli.main as m; m.build_app(['--help']); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "typer" in loaded
    assert loaded.isdisjoint({"ray", "torch", "polars", "numpy", "sqlalchemy", "pydantic"})


@pytest.mark.parametrize("words", COMMANDS)
def test_each_command_has_help_without_the_extras(words):
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['ray', 'torch', 'psycopg', 'scipy']));"
        "from gputrim.cli.main import main; main()"
    )
    command = [sys.executable, "-c", code, *words.split(), "--help"]
    result = subprocess.run(command, capture_output=True, text=True)
    if words.startswith("ray") and result.returncode:
        assert "install the extra 'ray'" in result.stderr
    else:
        assert f"Usage: gputrim {words}" in result.stdout, result.stderr
