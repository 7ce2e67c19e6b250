"""Small sacct exports, written a row at a time."""

import base64
import gzip
import json
import time

from gputrim.slurm_integration.exports.history import attempts_of
from gputrim.slurm_integration.exports.source import read_file
from support.records import CARD_MIB, T0


def clock(offset_s):
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(T0 + offset_s))


def row(id, *, submit=0, start=None, took=3600, gpus=1, nodes=1, **cells):
    start = submit if start is None else start
    gres = f"gres/gpu:a100={gpus},gres/gpu={gpus}," if gpus else ""
    return {
        "JobID": str(id),
        "User": "alice",
        "Account": "physics",
        "JobName": "train",
        "State": "COMPLETED",
        "Submit": clock(submit),
        "Start": clock(start),
        "End": clock(start + took),
        "Timelimit": "1-00:00:00",
        "AllocTRES": f"cpu=4,{gres}mem=16G,node={nodes}",
    } | cells


def step(id, **cells):
    return row(id, User="", Timelimit="", **cells)


def jobstats(*busy_percent, memory_mib=6144, cpu_s=3600):
    cards = dict(enumerate(busy_percent))
    node = {
        "total_time": cpu_s,
        "used_memory": 12 << 30,
        "gpu_utilization": cards,
        "gpu_used_memory": {card: memory_mib << 20 if busy else 0 for card, busy in cards.items()},
        "gpu_total_memory": dict.fromkeys(cards, CARD_MIB << 20),
    }
    packed = gzip.compress(json.dumps({"nodes": {"n1": node}}).encode())
    return "JS1:" + base64.b64encode(packed).decode()


def grid(rows):
    header = list(dict.fromkeys(name for cells in rows for name in cells))
    return [header, *([cells.get(name, "") for name in header] for cells in rows)]


def parsable(rows, delimiter="|", end=""):
    return "".join(delimiter.join(cells) + end + "\n" for cells in grid(rows))


def save(folder, content):
    """`content` is rows, text or bytes."""
    content = parsable(content) if isinstance(content, list) else content
    path = folder / "history"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(folder, content, *needs, **options):
    return attempts_of(read_file(save(folder, content)), needs, **options)
