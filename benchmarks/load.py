"""One service under a large site's load.

The service, its store and its HTTP API are real. The agents are simulated by one process with a
connection for each, and the scheduler's list is generated: every GPU runs a one-GPU job, and jobs
turn over at the stated daily rate.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil

from gputrim.cli.collector import collect_less_often
from gputrim.cli.daemon import until_signalled
from gputrim.common.config.root import Config
from gputrim.common.records.codec import encode
from gputrim.common.records.jobs import Job, Node, Resources, Slot, Snapshot, State, Workload
from gputrim.common.records.samples import (
    DeviceReading,
    HostReading,
    NodeSample,
    ProcessReading,
    SampleBatch,
)
from gputrim.common.service.api import build_api
from gputrim.common.service.features.listed import FEATURES
from gputrim.common.service.server import allow_many_connections, serving
from gputrim.common.service.service import Service
from gputrim.common.store.store import Store
from gputrim.sandbox.ports import free_port

GPUS_PER_NODE = 8
INTERVAL_S = 10
TOKEN = "benchmark"
REQUEST = Resources(gpus=1, gpu_type="a100", cpus=8, host_memory_mib=65536, time_limit_s=86400)


class Site:
    def __init__(self, nodes: int, jobs_per_day: int) -> None:
        self.nodes = nodes
        self.gpus = nodes * GPUS_PER_NODE
        self.runtime_s = round(86400 * self.gpus / jobs_per_day)

    def turn(self, gpu: int, at: float) -> tuple[int, float]:
        """Which job a GPU runs at a time, and when it started. Ends are spread evenly."""
        offset_s = gpu * self.runtime_s // self.gpus
        turn = int((at - offset_s) // self.runtime_s)
        return turn * self.gpus + gpu, float(turn * self.runtime_s + offset_s)

    def job(self, gpu: int, at: float) -> Job:
        number, started_at = self.turn(gpu, at)
        user = number % 500
        return Job(
            id=str(number),
            user=f"user{user}",
            account=f"account{user % 40}",
            name="train",
            submitted_at=started_at - 60,
            started_at=started_at,
            state=State.RUNNING,
            requested=REQUEST,
            workload=Workload(f"w{number % 5000}", f"f{user}"),
            slots=(Slot(f"n{gpu // GPUS_PER_NODE}", gpu % GPUS_PER_NODE),),
        )

    def snapshot(self, since: float) -> Snapshot:
        now = time.time()
        running = tuple(self.job(gpu, now) for gpu in range(self.gpus))
        ended = tuple(
            replace(self.job(gpu, start - 1), state=State.COMPLETED, ended_at=start)
            for gpu, job in enumerate(running)
            if (start := job.key.started_at) > since
        )
        sizes = {"gpu_type": "a100", "gpus": GPUS_PER_NODE, "gpu_memory_mib": 81920, "free_gpus": 0}
        nodes = tuple(Node(name=f"n{n}", **sizes) for n in range(self.nodes))
        return Snapshot(at=now, nodes=nodes, running=running, ended=ended)

    def apply(self, decisions):
        return [True] * len(decisions)

    def sample(self, node: int, sequence: int) -> NodeSample:
        now, devices, jobs = time.time(), [], []
        for index in range(GPUS_PER_NODE):
            job_id, busy = str(self.turn(node * GPUS_PER_NODE + index, now)[0]), random.random()
            shares = ("busy", "memory_busy", "sm_activity", "sm_occupancy", "memory_bandwidth")
            device = DeviceReading(
                uuid=f"GPU-{node:028x}{index:08x}",
                gpu_index=index,
                model="A100",
                simulated=True,
                memory_total_mib=81920,
                memory_mib=20000,
                power_w=60 + 300 * busy,
                power_limit_w=400,
                temperature_c=60,
                throttle_reasons=(),
                pcie_mib_s=900 * busy,
                processes=(ProcessReading(pid=index, memory_mib=20000, busy=busy, job_id=job_id),),
                **dict.fromkeys(shares, busy),
            )
            devices.append(device)
            jobs.append(HostReading(job_id=job_id, cpu_cores=4, host_memory_mib=9000, io_mib_s=30))
        return NodeSample(
            sequence=sequence, at=now, interval_s=INTERVAL_S, devices=(*devices,), jobs=(*jobs,)
        )


def serve(config: Config, site: Site, folded, worst_lag_s) -> None:
    stop = until_signalled()
    collect_less_often()
    service = Service(config, site, FEATURES)
    take = service.tracker.inbox.take

    def counted(is_ready, now):
        for node, sample in take(is_ready, now):
            yield node, sample
            folded.value += 1
            worst_lag_s.value = max(worst_lag_s.value, time.time() - sample.at)

    service.tracker.inbox.take = counted
    with serving(build_api(service), config):
        service.run(stop)


async def agent(site: Site, node: int, port: int, samples: int, replies_s: list[float]) -> None:
    due_s = time.monotonic() + INTERVAL_S * node / site.nodes
    await asyncio.sleep(due_s - time.monotonic())
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for sequence in range(1, samples + 1):
        await asyncio.sleep(due_s - time.monotonic())
        due_s += INTERVAL_S
        # Unlike a real agent it never sends again, so whatever is refused counts as lost.
        batch = SampleBatch(node=f"n{node}", after=0, samples=(site.sample(node, sequence),))
        body, sent_s = encode(batch), time.monotonic()
        head = f"POST /v1/samples HTTP/1.1\r\nHost: gputrim\r\nAuthorization: Bearer {TOKEN}"
        writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        await reader.readuntil(b"}")
        replies_s.append(time.monotonic() - sent_s)
    writer.close()


async def drive(site: Site, port: int, samples: int, service: psutil.Process):
    replies_s, memory_mib = [], []
    agents = asyncio.gather(*(agent(site, n, port, samples, replies_s) for n in range(site.nodes)))
    while not agents.done():
        memory_mib.append(service.memory_info().rss >> 20)
        await asyncio.wait([agents], timeout=1)
    await agents
    return sorted(replies_s), memory_mib


def measure(site: Site, seconds: int, store_url: str | None, folder: Path) -> dict[str, object]:
    port = free_port()
    (folder / "token").write_text(TOKEN)
    # A short run still includes saving every running job.
    save_s = min(Config().service.save_interval_s, seconds / 2)
    service_settings = {"port": port, "token_file": folder / "token", "save_interval_s": save_s}
    config = Config(
        state_dir=folder, run_dir=folder, service=service_settings, store={"url": store_url}
    )
    folded, worst_lag_s = multiprocessing.RawValue("q"), multiprocessing.RawValue("d")
    process = multiprocessing.Process(target=serve, args=(config, site, folded, worst_lag_s))
    process.start()
    try:
        while not config.api_socket.exists() and process.is_alive():
            time.sleep(0.1)
        service, started_at = psutil.Process(process.pid), time.time()
        service.cpu_percent()
        replies_s, memory_mib = asyncio.run(drive(site, port, seconds // INTERVAL_S, service))
        cpu_share = service.cpu_percent() / 100
        deadline_s = time.monotonic() + 3 * config.service.interval_s
        while folded.value < len(replies_s) and time.monotonic() < deadline_s:
            time.sleep(0.2)
    finally:
        process.terminate()
        process.join()
    closed = [run for run in Store.open(config).closed_runs() if run.job.ended_at > started_at]
    quarter = len(memory_mib) // 4
    return {
        "gpus": site.gpus,
        "samples_lost": len(replies_s) - folded.value,
        "lag_s": round(worst_lag_s.value, 1),
        "store": "postgresql" if store_url else "sqlite",
        "seconds": seconds,
        "samples": len(replies_s),
        "runs_stored": len(closed),
        "reply_median_ms": round(1000 * replies_s[len(replies_s) // 2], 1),
        "reply_longest_s": round(replies_s[-1], 2),
        "service_cores": round(cpu_share, 2),
        "memory_mib_by_quarter": [max(memory_mib[q * quarter :][:quarter]) for q in range(4)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=1250)
    parser.add_argument("--jobs-per-day", type=int, default=100_000)
    parser.add_argument("--seconds", type=int, default=80)
    parser.add_argument("--store-url", help="an empty PostgreSQL database; the default is SQLite")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    allow_many_connections()
    with tempfile.TemporaryDirectory() as folder:
        site = Site(arguments.agents, arguments.jobs_per_day)
        result = measure(site, arguments.seconds, arguments.store_url, Path(folder))
    lines = "\n".join(f"{name:22} {value}" for name, value in result.items())
    print(json.dumps(result) if arguments.json else lines)


if __name__ == "__main__":
    main()
