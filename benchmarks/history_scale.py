"""Times `audit` and `backtest` on generated exports of two sizes, ten times apart.

    python benchmarks/history_scale.py --rows 1000000

With steps, three rows make a job, and it has a Jobstats summary. Without, each row is a job.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import generated_history
import psutil
from predictions import show

FORMS = {
    "steps and Jobstats": {"steps": True, "figures": "jobstats"},
    "jobs only": {"steps": False, "figures": "none"},
    "jobs only, with GPU peaks": {"steps": False, "figures": "peaks"},
}


def timed(command, path):
    started_s = time.perf_counter()
    arguments = [sys.executable, "-m", "gputrim.cli", command, path, "--json"]
    child, peak_bytes = psutil.Popen(arguments, stdout=subprocess.DEVNULL), 0
    while child.poll() is None:
        with suppress(psutil.NoSuchProcess):  # a backtest may have a second process
            family = child, *child.children(recursive=True)
            peak_bytes = max(peak_bytes, sum(process.memory_info().rss for process in family))
        time.sleep(0.05)
    if child.returncode:
        sys.exit(f"{command} failed")
    return {"wall_s": time.perf_counter() - started_s, "peak_gb": peak_bytes / 1e9}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "history.txt"
        for name, form in FORMS.items():
            for rows in (options.rows // 10, options.rows):
                generated_history.write(path, rows, **form)
                figures[f"{rows:,} rows, {name}"] = {
                    command: timed(command, path) for command in ("audit", "backtest")
                }
    print(json.dumps(figures)) if options.json else show(figures)


if __name__ == "__main__":
    main()
