"""gputrim ray plan"""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from gputrim.cli.options import JsonOption, print_json
from gputrim.common.errors import GputrimError
from gputrim.common.report.text import printable
from gputrim.ray_integration.autoscaler.cluster_file import read_cluster
from gputrim.ray_integration.autoscaler.compare import gputrim_bill, parse_demand, stock_bill


def command(
    cluster_file: Annotated[Path, typer.Argument(help="A file for `ray up`.")],
    demand: Annotated[
        list[str],
        typer.Option(metavar="COUNTxGPUS", help="Such as 8x1 or 4x0.5,cpus=2,memory=8G,type=T4."),
    ],
    price: Annotated[
        list[str] | None, typer.Option(metavar="TYPE=USD", help="One node for an hour.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show the nodes that stock Ray and gputrim would launch for a demand. Nothing is launched."""
    shapes = parse_demand(demand)
    cluster = read_cluster(cluster_file).stating(price or ())
    for name, each in cluster.node_types.items():
        if each.max_workers and not each.resources:
            print(f"{printable(name)} is left out: it lists no resources.", file=sys.stderr)
    types = cluster.node_types
    if unpriced := [n for n in cluster.unpriced() if types[n].resources or types[n].min_workers]:
        options = " ".join(f"--price {name}=USD" for name in unpriced)
        raise GputrimError(f"prices are missing; add {printable(options)}")
    bills = {"stock": stock_bill(cluster, shapes), "gputrim": gputrim_bill(cluster, shapes)}
    if as_json:
        print_json({name: asdict(bill) for name, bill in bills.items()})
        return
    print(f"{'':8}{'per hour':>10}{'cannot run':>12}  nodes")
    for name, bill in bills.items():
        nodes = printable(", ".join(f"{count} x {kind}" for kind, count in bill.nodes.items()))
        print(f"{name:8}{bill.cost_per_hour:>10,.2f}{bill.unplaced:>12,}  {nodes or 'none'}")
