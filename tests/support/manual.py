"""The commands that the manual shows, so that tests can run them as they are written."""

import re
from dataclasses import dataclass

from gputrim.cli.main import COMMANDS
from support.wheel import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
_IN_A_BLOCK = re.compile(
    r"^(?:\$ (gputrim .*)\n((?:(?!\$ ).*\n)*)|(gputrim [a-z].*))", re.MULTILINE
)


@dataclass(frozen=True)
class Example:
    line: str
    output: str = ""  # where the manual shows it

    def __str__(self):
        return self.line[:60]

    @property
    def command(self):
        return next((c for c in COMMANDS if f"{self.line} ".startswith(f"gputrim {c} ")), None)

    @property
    def needs(self):
        """What must be running. The demos and the daemons have tests of their own."""
        if self.command in ("demo", "serve", "agent"):
            return "itself"
        if self.command == "ray submit":
            return "ray"
        on_files = self.command in ("estimate", "ray config", "ray plan") or ".txt" in self.line
        return "nothing" if on_files else "slurm"


def blocks(page, *languages):
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for language, text in found if language in languages]


def mentions(page):
    """Each `gputrim ...` in a shell block or between backticks."""
    for block in blocks(page, "sh", "console", ""):
        for prompted, output, plain in _IN_A_BLOCK.findall(re.sub(r"\\\n *", "", block)):
            yield Example(re.sub(r" +# .*", "", prompted or plain), output)
    for line in re.findall(r"`(gputrim [a-z][^`]*)`", page.read_text()):
        yield Example(" ".join(line.split()))


def examples(needs):
    """In the manual's order. A bare name is one only if the command takes no argument."""
    whole_as_named = {"audit", "doctor", "top", "usage", "slurm install", "slurm uninstall"}
    return [
        example
        for example in dict.fromkeys(example for page in PAGES for example in mentions(page))
        if example.needs == needs
        and (example.command in whole_as_named or example.line != f"gputrim {example.command}")
    ]
