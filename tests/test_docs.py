"""The manual's commands run, and its settings and links are real.

Commands that need a cluster are run in slurm/test_manual.py and ray/test_job_queue.py.
"""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer

from gputrim.cli.main import build_app
from gputrim.common.config.root import Config
from support.manual import PAGES, blocks, examples, mentions
from support.wheel import ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
SMALL_LLAMA = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 1000,
}


@pytest.fixture
def home(tmp_path):
    """Holds the files that the manual's examples name."""
    for name in ("examples", "plugins"):
        (tmp_path / name).symlink_to(ROOT / name)
    shutil.copy(ROOT / "examples/train_classifier.py", tmp_path / "train.py")
    shutil.copy(ROOT / "plugins/ray/aws.yaml", tmp_path / "cluster.yaml")
    runpy.run_path(ROOT / "benchmarks/generated_history.py")["write"](tmp_path / "history.txt", 900)
    (tmp_path / "llama-8b").mkdir()
    (tmp_path / "llama-8b/config.json").write_text(json.dumps(SMALL_LLAMA))
    (tmp_path / "gputrim.toml").write_text('state_dir = "state"\nrun_dir = "run"')
    return tmp_path


@pytest.mark.parametrize("example", examples("nothing"), ids=str)
def test_an_example_runs_and_prints_what_is_shown(home, example):
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "GPUTRIM_CONFIG": "gputrim.toml",
        "COLUMNS": "120",
    }
    line = example.line
    if "cluster.gputrim.yaml" in line:
        line = f"gputrim ray config cluster.yaml && {line}"
    done = subprocess.run(
        line, shell=True, cwd=home, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert " ".join(example.output.split()) in " ".join(done.stdout.split())


@each_page
def test_commands_and_their_options_exist(page):
    for example in mentions(page):
        assert example.command, f"no such command: {example.line}"
        path = example.command.split()
        command = typer.main.get_command(build_app(path))
        for name in path:
            command = command.commands[name]
        known = {o for p in command.params for o in (*p.opts, *p.secondary_opts)} | {"--help"}
        assert set(re.findall(r"--\w[\w-]*", example.line.partition(" -- ")[0])) <= known, example


@each_page
def test_settings_are_valid(page):
    for text in blocks(page, "toml"):
        assert Config.model_validate(tomllib.loads(text)).model_fields_set


@each_page
def test_links_and_scripts_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for script in re.findall(r"\b(?:benchmarks|examples|scripts)/[\w.-]*\w", text):
        assert (ROOT / script).exists(), script


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_the_configuration_page_is_current():
    page = runpy.run_path(ROOT / "scripts/configuration_page.py")["page"]()
    assert (ROOT / "docs/configuration.md").read_text() == page, "run: make docs"
