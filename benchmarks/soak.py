"""Days of a large site's work, on a clock that runs fast: do memory and the store level off?

The service, its policies and its store are real, and the site is that of load.py. To save time,
the service looks and the agents sample only every half hour, not through HTTP. Every other job is
of a workload that never comes again, and retention is cut to days.
"""

import argparse
import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import psutil
from load import Site

from gputrim.cli.collector import collect_less_often
from gputrim.common.config.root import Config
from gputrim.common.records.jobs import Job, Workload
from gputrim.common.records.samples import SampleBatch
from gputrim.common.service.features.listed import FEATURES
from gputrim.common.service.service import Service
from gputrim.common.store.forecast_cache import ForecastCache

STEP_S = 1800
DAY_S = 86400


class RestlessSite(Site):
    def job(self, gpu: int, at: float) -> Job:
        job = super().job(gpu, at)
        if gpu % 2:
            return job
        return replace(job, name=f"try{job.id}", workload=Workload(f"w{job.id}", f"f{job.id}"))


def run_days(site: Site, days: int, config: Config):
    now = time.time()
    with patch("time.time", lambda: now), patch("time.monotonic", lambda: now):
        service, forecasts = Service(config, site, FEATURES), ForecastCache()
        for step in range(1, days * DAY_S // STEP_S + 1):
            now += STEP_S
            for node in range(site.nodes):
                sample = replace(site.sample(node, step), interval_s=STEP_S)
                batch = SampleBatch(node=f"n{node}", after=0, samples=(sample,))
                service.tracker.inbox.receive(batch, now)
            service.tick()
            forecasts.refresh(service.store)  # as Slurm's submit process does
            if step * STEP_S % DAY_S == 0:
                yield service
        service.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=1250)
    parser.add_argument("--jobs-per-day", type=int, default=100_000)
    parser.add_argument("--days", type=int, default=8)
    parser.add_argument("--keep-days", type=int, default=2)
    arguments = parser.parse_args()
    collect_less_often()
    keep_s = arguments.keep_days * DAY_S
    with tempfile.TemporaryDirectory() as folder:
        config = Config(
            state_dir=Path(folder),
            service={"interval_s": STEP_S},
            agent={"interval_s": STEP_S},
            store={"keep_runs_s": keep_s, "keep_details_s": keep_s},
        )
        site = RestlessSite(arguments.agents, arguments.jobs_per_day)
        for day, service in enumerate(run_days(site, arguments.days, config), 1):
            count = service.registry.get_sample_value
            figures = {
                "day": day,
                "runs": round(count("gputrim_runs_total", {"state": "completed"})),
                "memory_mib": psutil.Process().memory_info().rss >> 20,
                "store_mib": config.sqlite_path.stat().st_size >> 20,
                "cpu_s": round(time.process_time()),
            }
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
