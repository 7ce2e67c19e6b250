"""How many GPUs' worth of work may be inside Ray at once."""

from collections.abc import Sequence

from gputrim.ray_integration.tables import Gpus

_LOOKAHEAD = 0.125  # of the cluster
_LOOKAHEAD_S = 0.4  # of work, which is more where tasks are short
_SETTLE_S = 1.0
_ROUNDING = 1e-6


class Headroom:
    """A little more than the cluster has, so that Ray always has the next piece of work at hand
    and its autoscaler sees the demand. More again while GPUs lie free beside gated work, which
    happens when admitted work cannot run for want of something else."""

    def __init__(self) -> None:
        self._gpus = Gpus(0, 0)
        self._overbooked = 0.0
        self._granted = self._granted_per_s = 0.0
        self._draining = False
        self._window = [0.0]  # GPUs that lay free beside gated work
        self._window_at = 0.0

    @property
    def reach(self) -> float:
        return max(self._gpus.total, self._gpus.most or 0)

    def observe(
        self, gpus: Gpus, admitted: float, sizes: Sequence[float], any_waiting: bool, now: float
    ) -> None:
        """`sizes` are those of the admitted work, which totals `admitted` GPUs."""
        self._gpus = gpus
        unstarted = admitted - (gpus.total - gpus.free)
        # Ray reserves nothing, so small work at hand would take each GPU that a wide task needs.
        self._draining = any(1 < size <= unstarted and 0 < gpus.free < size for size in sizes)
        self._window.append(gpus.free if any_waiting and not self._draining else 0.0)
        if now - self._window_at >= _SETTLE_S:
            wasted = min(self._window)
            self._overbooked = max(0.0, self._overbooked + (wasted if wasted > _ROUNDING else -1))
            self._granted_per_s, self._granted = self._granted / (now - self._window_at), 0.0
            self._window, self._window_at = [self._window[-1]], now

    def note_granted(self, gpus: float) -> None:
        self._granted += gpus

    def capacity(self, widest_waiting: float) -> float:
        if self._draining:
            return self.reach
        turnover = _LOOKAHEAD_S * self._granted_per_s
        lookahead = max(1.0, _LOOKAHEAD * self._gpus.total, turnover, widest_waiting)
        return max(self.reach, self._gpus.total + lookahead) + self._overbooked
