"""What the autoscaler sees at one moment, as plain values."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

GPU = "GPU"
ACCELERATOR_PREFIX = "accelerator_type:"
NODE_ID_LABEL = "ray.io/node-id"


@dataclass(frozen=True, slots=True)
class LabelRule:
    key: str
    values: frozenset[str]
    negated: bool = False


Selector = frozenset[LabelRule]


def matches(selector: Selector, labels: Mapping[str, str]) -> bool:
    return all((labels.get(rule.key) in rule.values) != rule.negated for rule in selector)


@dataclass(frozen=True, slots=True)
class Shape:
    """A task, an actor or a bundle that waits."""

    resources: tuple[tuple[str, float], ...]
    selectors: tuple[Selector, ...] = ()  # in order of preference

    @classmethod
    def of(cls, resources: Mapping[str, float], *selectors: Selector) -> "Shape":
        return cls(tuple(sorted(item for item in resources.items() if item[1] > 0)), selectors)


class Strategy(Enum):
    ANYWHERE = auto()  # PACK and SPREAD, which only state a preference
    ONE_NODE = auto()
    SEPARATE_NODES = auto()


@dataclass(frozen=True, slots=True)
class Group:
    """A placement group that waits. It is of no use unless every bundle is placed."""

    bundles: tuple[Shape, ...]
    strategy: Strategy = Strategy.ANYWHERE
    label: str = ""  # with SEPARATE_NODES: on the nodes that already hold one of its bundles


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeKind:
    name: str
    resources: Mapping[str, float]
    labels: Mapping[str, str] = field(default_factory=dict)
    min_nodes: int = 0
    max_nodes: int
    price_per_hour: float | None = None
    failed_at: float | None = None  # when it last could not be launched


class Phase(Enum):
    JOINING = auto()
    IDLE = auto()
    BUSY = auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class Machine:
    id: str  # Ray's node id, once it has one
    kind: str
    phase: Phase
    total: Mapping[str, float]
    available: Mapping[str, float]
    labels: Mapping[str, str] = field(default_factory=dict)
    cards: tuple[int, ...] = ()  # the free steps of each


@dataclass(frozen=True, slots=True, kw_only=True)
class View:
    at: float = 0.0
    kinds: tuple[NodeKind, ...]
    max_nodes: int | None = None
    machines: tuple[Machine, ...] = ()
    shapes: Counter[Shape] = field(default_factory=Counter)
    groups: tuple[Group, ...] = ()
    # What request_resources() wants the cluster to be able to hold, were it empty.
    floor: Counter[Shape] = field(default_factory=Counter)
