"""What gputrim and the probe tell each other."""

import json
from dataclasses import asdict, dataclass
from enum import Enum, IntEnum
from pathlib import Path

ORDERS_VARIABLE = "GPUTRIM_DRY_RUN"
REPORT_SUFFIX = ".report"
STARTED_FILE = "started"
STOP_FILE = "stop"
MIN_STEPS = 3
# Among a report's events, +n makes allocation n, -n frees it, and this one is empty_cache().
EMPTY_CACHE = 0


@dataclass(frozen=True)
class Orders:
    report_dir: str
    time_limit_s: float
    started_at: float
    min_steps: int
    assume_steady: bool

    def encode(self) -> str:
        return json.dumps(asdict(self))

    def file(self, name: str) -> Path:
        return Path(self.report_dir) / name


class Role(IntEnum):
    """What an allocation holds."""

    ACTIVATIONS = 0
    WEIGHTS = 1
    GRADIENTS = 2
    OPTIMIZER = 3
    BLAS_WORKSPACE = 4  # Its size depends on the card.
    CONVOLUTION_WORKSPACE = 5  # Modelled: only cuDNN knows the true size.


class Work(IntEnum):
    """What a kernel does, as far as its speed goes."""

    STREAMING = 0
    MATMUL = 1
    CONVOLUTION = 2
    ATTENTION = 3


class Arithmetic(IntEnum):
    FP32 = 0
    TF32 = 1
    FP16 = 2
    BF16 = 3
    FP64 = 4


class Gap(Enum):
    """Something that a dry run left uncovered, and that could raise the peak."""

    EVALUATION = "no evaluation pass was seen"
    LONGEST_BATCH = "the longest batch may not have been seen"
    UNREAD_LOADER = "one of the program's data loaders was never read"
    GROWTH = "memory was still growing from step to step"
    INVENTED_BRANCH = "the model chose what to do next from an invented value"
    FAILURE = "the program failed before its end"
    ALLOCATOR = "the allocator has settings that are not replayed"
