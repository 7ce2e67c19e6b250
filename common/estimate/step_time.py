"""How long a step takes on a card, from its counted operations and bytes."""

from dataclasses import dataclass

from gputrim.common.estimate.cards import Card
from gputrim.common.estimate.probe.protocol import Arithmetic, Work
from gputrim.common.estimate.trace import Trace

# The shares of a data sheet's peak that good kernels are commonly reported to reach. Not fitted.
_OF_PEAK_ARITHMETIC = {Work.MATMUL: 0.65, Work.CONVOLUTION: 0.35, Work.ATTENTION: 0.4}
_OF_PEAK_BANDWIDTH = 0.7
_KERNEL_OVERHEAD_S = 3e-6
_LAUNCH_S = 12e-6  # Python and the dispatcher, for each kernel.


@dataclass(frozen=True)
class StepTime:
    gpu_ms: float
    launching_ms: float

    @property
    def ms(self) -> float:
        """The host queues kernels while the GPU runs them, so the slower one sets the pace."""
        return max(self.gpu_ms, self.launching_ms)


def step_time(trace: Trace, card: Card) -> StepTime | None:
    if not trace.step:
        return None
    rates = {
        Arithmetic.FP64: card.fp64,
        Arithmetic.FP32: card.fp32,
        Arithmetic.TF32: card.tf32,
        Arithmetic.FP16: card.half,
        Arithmetic.BF16: card.half,
    }
    gpu_s = 0.0
    for (work, arithmetic, operations, moved_bytes), count in trace.step:
        moving_s = moved_bytes / (card.bandwidth_gb_s * 1e9 * _OF_PEAK_BANDWIDTH)
        computing_s = operations and operations / (
            rates[arithmetic] * 1e12 * _OF_PEAK_ARITHMETIC[work]
        )
        gpu_s += count * (max(moving_s, computing_s) + _KERNEL_OVERHEAD_S)
    return StepTime(gpu_s * 1000, sum(count for _, count in trace.step) * _LAUNCH_S * 1000)
