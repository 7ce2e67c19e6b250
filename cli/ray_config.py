"""gputrim ray config"""

import shlex
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from gputrim.common.errors import GputrimError
from gputrim.common.records.decisions import Mode
from gputrim.common.report.text import printable
from gputrim.ray_integration.autoscaler.cluster_file import read_cluster
from gputrim.ray_integration.autoscaler.convert import cautions, converted
from gputrim.ray_integration.autoscaler.wheel import wheel_bytes, wheel_name


def command(
    cluster_file: Annotated[Path, typer.Argument(help="A file for `ray up`. It is only read.")],
    price: Annotated[
        list[str] | None, typer.Option(metavar="TYPE=USD", help="One node for an hour.")
    ] = None,
    gpu_memory: Annotated[
        list[str] | None, typer.Option(metavar="TYPE=SIZE", help="Of one card, such as 24G.")
    ] = None,
    mode: Annotated[
        Mode | None, typer.Option(help="For rightsizing and release. Default: advise.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Default: NAME.gputrim.yaml. - prints it."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the output file.")] = False,
) -> None:
    """Write a copy of a cluster YAML with gputrim on, and the wheel that its nodes install."""
    cluster = read_cluster(cluster_file).stating(price or (), gpu_memory or ())
    printing = output == Path("-")
    if printing or output is None:
        output = cluster_file.with_name(
            cluster_file.stem.removesuffix(".gputrim") + ".gputrim.yaml"
        )
    wheel = output.absolute().parent / "gputrim-wheel" / wheel_name()
    text = converted(cluster, str(wheel.parent), mode).encode()
    try:
        differs = not printing and (not output.exists() or output.read_bytes() != text)
        if differs and output.exists() and not force:
            raise GputrimError(f"{output} exists; name another with --output, or add --force")
        wheel.parent.mkdir(exist_ok=True)
        wheel.write_bytes(wheel_bytes())
        if differs:
            _replace(output.resolve(), text, like=cluster_file)
    except OSError as error:
        raise GputrimError(f"cannot write {output}: {error.strerror}") from error
    for caution in cautions(cluster):
        print(printable(caution), file=sys.stderr)
    if printing:
        sys.stdout.buffer.write(text)
    else:
        print(f"Wrote {output}. Start it with: ray up {shlex.quote(str(output))}")


def _replace(path: Path, content: bytes, like: Path) -> None:
    """All or nothing, and as private as the original, which may hold credentials."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        draft.write_bytes(content)
        draft.chmod(like.stat().st_mode & 0o666 | 0o600)
        draft.replace(path)
