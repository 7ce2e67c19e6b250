"""The entry point. A command's module is imported only when it runs, which keeps help fast."""

import atexit
import gc
import importlib
import io
import sys
from collections.abc import Mapping

import typer

from gputrim.common.errors import GputrimError

# Words on the command line -> (module, summary)
COMMANDS = {
    "demo": ("demo", "Run the whole loop on a throw-away cluster with simulated GPUs."),
    "audit": ("audit", "Show what a site's sacct history wasted."),
    "backtest": ("backtest", "Show how good predictions would have been on a history."),
    "replay": ("replay", "Replay a history under stock Slurm and under gputrim."),
    "import": ("import_history", "Load a sacct history into the store."),
    "serve": ("serve", "Run the service, one for each cluster."),
    "agent": ("agent", "Run the agent, one on each GPU node."),
    "doctor": ("doctor", "Check the site's configuration and say what to fix."),
    "report": ("report", "Show what one job used and cost, and what to change."),
    "usage": ("usage", "Total GPU-hours and cost by owner."),
    "top": ("top", "Show the cluster now, worst waste first."),
    "why": ("why", "Show the decisions about a job, with their evidence."),
    "keep": ("keep", "Exempt a job from idle release for a while."),
    "estimate": ("estimate", "Size a PyTorch program, with no GPU."),
    "slurm install": ("slurm_install", "Add the hooks, beside the site's own."),
    "slurm uninstall": ("slurm_uninstall", "Remove the hooks and restore the site's own."),
    "ray config": ("ray_config", "Turn gputrim on in a cluster YAML."),
    "ray plan": ("ray_plan", "Price a demand, beside stock Ray."),
    "ray submit": ("ray_submit", "Queue a job under fair share."),
}
GROUPS = {"slurm": "Set up Slurm.", "ray": "Set up and use Ray."}
EXTRAS = {"ray": "ray", "scipy": "ray", "yaml": "ray", "ruamel": "ray", "psycopg": "postgres"}
PLAIN: Mapping[str, object] = {
    "add_completion": False,
    "no_args_is_help": True,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,
    "context_settings": {"help_option_names": ["-h", "--help"], "max_content_width": 100},
}


def _show_version(wanted: bool) -> None:
    if wanted:
        print("gputrim", importlib.import_module("importlib.metadata").version("gputrim"))
        raise typer.Exit


def _root(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Print the version."
    ),
) -> None:
    """Do more work on the GPUs that a Slurm or Ray cluster already has."""


def build_app(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(callback=_root, **PLAIN)  # type: ignore[arg-type]
    groups = {name: typer.Typer(help=text, no_args_is_help=True) for name, text in GROUPS.items()}
    for name, group in groups.items():
        app.add_typer(group, name=name)
    for words, (module_name, summary) in COMMANDS.items():
        *group_name, name = path = words.split()
        parent = groups[group_name[0]] if group_name else app
        if arguments[: len(path)] != path:
            parent.command(name, short_help=summary)(lambda: None)
            continue
        module = importlib.import_module(f"gputrim.cli.{module_name}")
        settings = getattr(module, "CONTEXT_SETTINGS", None)
        parent.command(name, context_settings=settings)(module.command)
    return app


def main() -> None:
    atexit.register(gc.freeze)  # collecting garbage on the way out takes a fifth of a short command
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may not fit the locale
    try:
        build_app(sys.argv[1:])(prog_name="gputrim")
    except (GputrimError, OSError) as error:  # for a full disk, the system's words name the cause
        sys.exit(f"gputrim: {error}")
    except ModuleNotFoundError as error:
        library = str(error.name).partition(".")[0]
        if library not in EXTRAS:
            raise
        sys.exit(f"gputrim: this needs {library}; install the extra '{EXTRAS[library]}'")
