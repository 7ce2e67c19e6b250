"""Replays the public traces, also on clusters that are tighter or roomier than the real one.

    python benchmarks/replay.py

Each figure is gputrim's over stock Slurm's, in simulation, at default settings.
"""

import argparse
import json
import tempfile
from pathlib import Path

import traces
from predictions import show, table_of

from gputrim.common.config.root import Config
from gputrim.common.records.jobs import PriorityWeights
from gputrim.common.replay.comparison import compare, replay, replayable
from gputrim.common.replay.slurm_model import Site

CASES = {
    "lonestar6, 72 nodes": ("lonestar6", Site(72, 3)),
    "lonestar6, 64 nodes": ("lonestar6", Site(64, 3)),
    "lonestar6, 68 nodes": ("lonestar6", Site(68, 3)),
    "lonestar6, 78 nodes": ("lonestar6", Site(78, 3)),
    "lonestar6, 72 nodes, fair share": (
        "lonestar6",
        Site(72, 3, None, PriorityWeights(1000, 10_000)),
    ),
    "thetagpu, 24 nodes": ("thetagpu", Site(24, 1)),
}
RATIOS = ("mean_bounded_slowdown", "mean_wait_s", "longest_wait_s", "wide_mean_wait_s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "history.txt"
        for name, (trace, site) in CASES.items():
            traces.convert(trace, path)
            jobs, notes = replayable(table_of(path), site)
            result = compare(replay(jobs, site, Config()), notes)
            figures[name] = {"stock_mean_wait_h": result.stock.mean_wait_s / 3600} | {
                key.removesuffix("_s"): getattr(result.gputrim, key) / getattr(result.stock, key)
                for key in RATIOS
            }
    print(json.dumps(figures)) if options.json else show(figures)


if __name__ == "__main__":
    main()
