"""Generated job timelines for the idle benchmark. None of this is measured.

Each story is a list of phases, and knows when its last work ends: that is the truth against which
a release is judged.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from gputrim.common.records.jobs import Kind

MINUTE, HOUR = 60, 3600
SIZES = [1] * 12 + [2] * 4 + [4] * 3 + [8]
Reading = dict[str, float | None]


def _card(busy: float, memory_mib: int, power: float, traffic: float | None = None) -> Reading:
    traffic = busy / 2 if traffic is None else traffic
    return {"busy": busy, "memory_mib": memory_mib, "power_share": power, "memory_busy": traffic}


EMPTY = _card(0, 0, 0.14)
HOLDING = _card(0, 30_000, 0.2)
BUSY = _card(0.9, 30_000, 0.8)
TRICKLE = _card(0.01, 30_000, 0.22)
STUCK = _card(1.0, 30_000, 0.2, traffic=0)
FALSE_ZERO = BUSY | {"sm_activity": 0.0}
MIG_SLICE: Reading = {"memory_mib": 9000}

QUIET: Reading = {"cpu_cores": 0.005, "io_mib_s": 0.0}
COMPUTING: Reading = {"cpu_cores": 3.0, "io_mib_s": 0.0}
DOWNLOADING: Reading = {"cpu_cores": 0.02, "io_mib_s": 4.0}
ONE_REQUEST: Reading = QUIET | {"work_per_s": 1 / 60}


@dataclass(frozen=True)
class Phase:
    seconds: float
    card: Reading | None  # None: the agent is down
    host: Reading | None
    working: bool = True
    cards_in_use: int | None = None  # the others are EMPTY


@dataclass(frozen=True)
class Story:
    phases: list[Phase]
    gpus: int
    kind: Kind = Kind.BATCH
    serves: bool = False
    wants_checkpoint: bool = False
    kept: bool = False  # its owner ran `gputrim keep`
    name: str = field(default="", compare=False)

    @property
    def length_s(self) -> float:
        return sum(phase.seconds for phase in self.phases)

    @property
    def work_s(self) -> float:
        """Idle phases come only at the end."""
        return sum(phase.seconds for phase in self.phases if phase.working)


class Author:
    def __init__(self, seed: int, longest_idle_s: float) -> None:
        self.random = random.Random(seed)
        self._longest_idle_s = longest_idle_s
        self._plots: list[Callable[[], Story]] = [
            self.steady,
            self.slow_start,
            self.evaluates_on_cpu,
            self.long_cpu_stage,
            self.low_utilization,
            self.waits_in_silence,
            self.declared_pause,
            self.notebook_in_use,
            self.partly_used,
            self.server_in_use,
            self.false_zero,
            self.mig_slice,
            self.agent_down,
            self.never_used,
            self.forgotten_salloc,
            self.abandoned,
            self.session_left_open,
            self.notebook_left_open,
            self.forgotten_server,
            self.hung,
        ]
        self._starts = [(self.random.random(), self.random.random()) for _ in self._plots]
        self._size_quantile = self._spell_quantile = 0.0

    def story(self, number: int) -> Story:
        telling, plot_number = divmod(number, len(self._plots))
        # Sizes and idle times are spread evenly over each plot's tellings (the R2 sequence, from
        # a random start). Drawn independently, a few wide jobs with long spells decide the score.
        size, spell = self._starts[plot_number]
        self._size_quantile = (size + telling * 0.7548776662) % 1
        self._spell_quantile = (spell + telling * 0.5698402910) % 1
        plot = self._plots[plot_number]
        return replace(plot(), name=plot.__name__)

    def _between(self, shortest_s: float, longest_s: float, quantile: float | None = None) -> float:
        """Log-uniform, in whole minutes."""
        quantile = self.random.random() if quantile is None else quantile
        return round(shortest_s * (longest_s / shortest_s) ** quantile / MINUTE) * MINUTE

    def _gpus(self) -> int:
        return SIZES[int(self._size_quantile * len(SIZES))]

    def _work(self, card: Reading = BUSY, longest_s: float = 8 * HOUR) -> Phase:
        return Phase(self._between(5 * MINUTE, longest_s), card, COMPUTING)

    def _idle(self, card: Reading, host: Reading = QUIET) -> Phase:
        seconds = self._between(30 * MINUTE, self._longest_idle_s, self._spell_quantile)
        return Phase(seconds, card, host, working=False)

    def _around(self, pause: Callable[[], Phase], times: int) -> list[Phase]:
        rounds = ([self._work(longest_s=HOUR), pause()] for _ in range(times))
        return [*(phase for pair in rounds for phase in pair), self._work(longest_s=HOUR)]

    def steady(self) -> Story:
        return Story([self._work()], self._gpus())

    def slow_start(self) -> Story:
        host = self.random.choice([COMPUTING, DOWNLOADING])
        loading = Phase(self._between(20 * MINUTE, 3 * HOUR), EMPTY, host)
        return Story([loading, self._work()], self._gpus())

    def evaluates_on_cpu(self) -> Story:
        return Story(self._around(lambda: Phase(20 * MINUTE, HOLDING, COMPUTING), 6), self._gpus())

    def long_cpu_stage(self) -> Story:
        stage = Phase(self._between(HOUR, 6 * HOUR), HOLDING, COMPUTING)
        return Story(self._around(lambda: stage, 1), self._gpus())

    def low_utilization(self) -> Story:
        return Story([replace(self._work(TRICKLE), host=QUIET)], self._gpus())

    def waits_in_silence(self) -> Story:
        def wait() -> Phase:
            return Phase(self._between(MINUTE, 40 * MINUTE), HOLDING, QUIET)

        return Story(self._around(wait, 4), self._gpus())

    def declared_pause(self) -> Story:
        pause = Phase(self._between(HOUR, 6 * HOUR), HOLDING, QUIET)
        return Story(self._around(lambda: pause, 1), self._gpus(), kept=True)

    def notebook_in_use(self) -> Story:
        def thought() -> Phase:
            return Phase(self._between(5 * MINUTE, 3 * HOUR), HOLDING, QUIET)

        return Story(self._around(thought, 3), 1, Kind.INTERACTIVE)

    def partly_used(self) -> Story:
        gpus, in_use = self.random.choice([(8, 2), (2, 1), (4, 1)])
        return Story([replace(self._work(), cards_in_use=in_use)], gpus)

    def server_in_use(self) -> Story:
        phases = [self._work(longest_s=10 * MINUTE)]
        for _ in range(30):
            card = self.random.choice([HOLDING, TRICKLE])  # a GPU sample may miss a request
            gap_s = math.ceil(self.random.expovariate(1 / 10)) * MINUTE
            phases += [Phase(gap_s, HOLDING, QUIET), Phase(MINUTE, card, ONE_REQUEST)]
        return Story(phases, self._gpus(), serves=True)

    def false_zero(self) -> Story:
        return Story([self._work(FALSE_ZERO)], self._gpus())

    def mig_slice(self) -> Story:
        return Story([replace(self._work(MIG_SLICE), host=QUIET)], 1)

    def agent_down(self) -> Story:
        glimpse = Phase(10 * MINUTE, HOLDING, QUIET)
        gap = Phase(self._between(30 * MINUTE, 6 * HOUR), None, None)
        return Story([self._work(), glimpse, gap, glimpse, self._work()], self._gpus())

    def never_used(self) -> Story:
        return Story([self._idle(EMPTY)], self._gpus())

    def forgotten_salloc(self) -> Story:
        return Story([self._idle(EMPTY)], 1, Kind.INTERACTIVE)

    def abandoned(self) -> Story:
        phases = [self._work(), self._idle(HOLDING)]
        return Story(phases, self._gpus(), wants_checkpoint=self.random.random() < 0.3)

    def session_left_open(self) -> Story:
        return Story([self._work(longest_s=HOUR), self._idle(EMPTY)], 1, Kind.INTERACTIVE)

    def notebook_left_open(self) -> Story:
        return Story([self._work(longest_s=HOUR), self._idle(HOLDING)], 1, Kind.INTERACTIVE)

    def forgotten_server(self) -> Story:
        return Story([self._work(), self._idle(HOLDING)], self._gpus(), serves=True)

    def hung(self) -> Story:
        return Story([self._work(), self._idle(STUCK, COMPUTING)], max(2, self._gpus()))
