"""The manual's commands, settings and links are real."""

import re
import runpy
import shlex
import tomllib

import pytest
import typer

from gputrim.cli.main import COMMANDS, build_app
from gputrim.common.config.root import Config
from support.wheel import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, *languages):
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for language, text in found if language in languages]


def commands(page):
    """Each `gputrim ...` in a shell block or between backticks, as words."""
    shell = "\n".join(blocks(page, "sh", "bash", "console", "")).replace("\\\n", " ")
    lines = re.findall(r"^(?:\$ |# |sudo |.*\| )*gputrim ([a-z].*)$", shell, re.MULTILINE)
    lines += re.findall(r"`gputrim ([a-z][^`]*)`", page.read_text())
    for line in lines:
        yield shlex.split(re.split(r" (?:--|\||>|&) ", line)[0], comments=True)


@each_page
def test_commands_and_their_options_exist(page):
    for words in commands(page):
        path = next((w for w in (words[:2], words[:1]) if " ".join(w) in COMMANDS), None)
        assert path, f"no such command: {words}"
        command = typer.main.get_command(build_app(path))
        for name in path:
            command = command.commands[name]
        known = {o for p in command.params for o in (*p.opts, *p.secondary_opts)} | {"--help"}
        used = {word.strip("[]").partition("=")[0] for word in words if re.match(r"\[?--\w", word)}
        assert used <= known, words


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
