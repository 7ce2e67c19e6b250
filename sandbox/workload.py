"""A stand-in for a training script, which uses a simulated GPU."""

import argparse
import random
import time

from gputrim.sandbox.gpu import SimulatedGpu

_STEP_S = 0.25


def train(memory_mib: int, busy: float, seconds: float, device: int = 0) -> None:
    """Takes `seconds` on a card of its own, and longer beside others. Memory is held to the end."""
    gpu = SimulatedGpu.visible()[device]
    gpu.allocate(memory_mib)
    steps = max(round(seconds / _STEP_S), 1)
    # Uneven steps keep sharers from falling into a rhythm in which they never collide.
    weights = [random.uniform(0.5, 1.5) for _ in range(steps)]
    scale_s = seconds / sum(weights)
    try:
        for weight in weights:
            gpu.compute(weight * scale_s * busy)
            time.sleep(weight * scale_s * (1 - busy))
    finally:
        gpu.free()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory-mib", type=int, required=True)
    parser.add_argument("--busy", type=float, required=True)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--seed", type=int)
    arguments = parser.parse_args()
    random.seed(arguments.seed)
    train(arguments.memory_mib, arguments.busy, arguments.seconds)


if __name__ == "__main__":
    main()
