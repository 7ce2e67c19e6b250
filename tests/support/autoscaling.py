"""Cluster files for Ray's fake provider, and a live cluster that scales by one."""

import textwrap
from collections import Counter
from pathlib import Path

import yaml

from gputrim.ray_integration.autoscaler.cluster_file import read_cluster
from gputrim.ray_integration.autoscaler.convert import converted
from gputrim.sandbox.ray_cluster import RayCluster, RayNode

HEAD = "ray.head.default"
FAKE_PROVIDER = {
    "type": "fake_multinode",
    "use_node_id_as_ip": True,
    "disable_node_updaters": True,
    "disable_launch_config_check": True,
    "launch_multiple": True,
}
RECORDING_PROVIDER = FAKE_PROVIDER | {
    "type": "external",
    "module": "support.recording_provider.RecordingProvider",
}
_PRELUDE = """
import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from gputrim.sandbox.waiting import wait_for

ray.init()

@ray.remote(num_cpus=0)
class Worker:
    count = 0

    def bump(self):
        self.count += 1
        return self.count

    def place(self):
        return ray.get_runtime_context().get_node_id(), tuple(ray.get_gpu_ids())

def start(count, pool, **options):
    return [Worker.options(resources={pool: 0.01}, **options).remote() for _ in range(count)]

def places(workers):
    return ray.get([worker.place.remote() for worker in workers], timeout=150)

def nodes(pool):
    return [node["NodeID"] for node in ray.nodes() if node["Alive"] and pool in node["Resources"]]
"""


def node_type(gpus, cpus=4, *, max_workers=8, min_workers=0, labels=None, **resources):
    return {
        "resources": {"CPU": cpus, "GPU": gpus, **resources},
        "labels": labels or {},
        "node_config": {},
        "min_workers": min_workers,
        "max_workers": max_workers,
    }


def cluster_file(folder, node_types, **top_level):
    cluster = {
        "cluster_name": "test",
        "max_workers": 20,
        "upscaling_speed": 20,
        "provider": FAKE_PROVIDER,
        "head_node_type": HEAD,
        "available_node_types": {HEAD: node_type(0, 0, max_workers=0), **node_types},
    }
    path = folder / "cluster.yaml"
    path.write_text(yaml.safe_dump(cluster | top_level))
    return path


class ScalingCluster(RayCluster):
    """Runs on what `gputrim ray config` makes of `priced`: names to (node type, price)."""

    def __init__(self, folder, priced, environment=None):
        types = {name: each for name, (each, _) in priced.items()}
        path = cluster_file(folder, types, provider=RECORDING_PROVIDER, idle_timeout_minutes=0.1)
        cluster = read_cluster(path).stating(f"{name}={usd}" for name, (_, usd) in priced.items())
        super().__init__(
            [RayNode(gpu_memory_mib=(), cpus=0)],
            hooked=False,
            autoscaling=yaml.safe_load(converted(cluster, str(folder))) | {"file_mounts": {}},
            environment={
                "PYTHONPATH": str(Path(__file__).parents[1]),
                # The fake provider stands still while it waits for a node that failed to start.
                "RAY_raylet_start_wait_time_s": "16",
                **(environment or {}),
            },
        )

    def drive(self, script):
        return self.run("python", "-c", _PRELUDE + textwrap.dedent(script))

    def launched(self, prefix):
        return Counter(note.name.split(".")[1] for note in self.folder.glob(f"launched.{prefix}*"))

    def autoscaler_log(self):
        return "".join(path.read_text() for path in self.logs.glob("monitor.log*"))
