"""Small programs under the probe, and traces made up without one."""

import importlib.util
import os
import sys
from textwrap import dedent

from gputrim.common.estimate.dry_run import Limits, trace_command
from gputrim.common.estimate.probe.protocol import Arithmetic, Role, Work
from gputrim.common.estimate.trace import Trace
from support.needs import unavailable

MIB = 2**20
# Long enough that a busy machine changes nothing that a dry run decides by the clock.
PATIENT = Limits(time_s=1200)
PREAMBLE = """
import torch
from torch import nn
from torch.utils.data import DataLoader

def step(model, optimizer, x):
    model(x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def need_torch():
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "peft"))):
        unavailable("PyTorch is missing: pip install '.[estimate]'")


def write_program(folder, source):
    need_torch()
    script = folder / "train.py"
    script.write_text(PREAMBLE + dedent(source))
    # Name another interpreter to check another release of PyTorch.
    return [os.environ.get("ESTIMATE_TEST_PYTHON", sys.executable), str(script)]


def trace_program(folder, source, **options):
    return trace_command(write_program(folder, source), PATIENT, **options)


def made_up_trace(weights_mib=1000, activations_mib=4000, **changes):
    """Batch 8: weights, then activations that come and go. A step is 100 TFLOP of bfloat16."""
    fields = {
        "torch_version": "2.13.0",
        "sizes": [0, weights_mib * MIB, activations_mib * MIB],
        "roles": [Role.ACTIVATIONS, Role.WEIGHTS, Role.ACTIVATIONS],
        "grows_with_batch": [False, False, True],
        "events": [1, 2, -2],
        "step": [((Work.MATMUL, Arithmetic.BF16, 10**12, MIB), 100)],
        "steps": 3,
        "batch_size": 8,
        "ended": True,
        "shapes_vary": False,
        "unlucky_order_ratio": 1.0,
        "invented_values": False,
        "tunes_convolutions": False,
        "skipped_hub_kernels": False,
        "allocator_settings": "",
        "gaps": [],
        "failure": None,
    }
    return Trace(**fields | changes)
