"""Common NVIDIA cards, and how a scheduler's name for a GPU type is matched to one."""

import re
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Card:
    """Rates are the data sheet's dense peaks, in TFLOP/s."""

    name: str
    compute_capability: int
    memory_mib: int
    # The CUDA context with lazily loaded kernels: assumed. It grows with the multiprocessors.
    context_mib: int
    bandwidth_gb_s: float
    fp64: float
    fp32: float
    tf32: float
    half: float

    @property
    def is_ampere_or_later(self) -> bool:
        return self.compute_capability >= 80


# Where a name could mean several cards, it means the first of them: the smallest.
CARDS = (
    Card("t4", 75, 15360, 200, 320, 0.25, 8.1, 8.1, 65),
    Card("v100-16gb", 70, 16384, 400, 900, 7.8, 15.7, 15.7, 125),
    Card("v100-32gb", 70, 32768, 400, 900, 7.8, 15.7, 15.7, 125),
    Card("l4", 89, 23034, 280, 300, 0.5, 30.3, 60, 121),
    Card("a10", 86, 23028, 330, 600, 0.5, 31.2, 62.5, 125),
    Card("a10g", 86, 23028, 350, 600, 0.5, 35, 35, 70),
    Card("a30", 80, 24576, 320, 933, 5.2, 10.3, 82, 165),
    Card("rtx-3090", 86, 24576, 350, 936, 0.6, 35.6, 35.6, 71),
    Card("rtx-4090", 89, 24564, 480, 1008, 1.3, 82.6, 82.6, 165),
    Card("a100-40gb", 80, 40960, 520, 1555, 9.7, 19.5, 156, 312),
    Card("a40", 86, 46068, 350, 696, 0.6, 37.4, 74.8, 150),
    Card("rtx-a6000", 86, 49140, 350, 768, 0.6, 38.7, 77.4, 155),
    Card("l40", 89, 46068, 520, 864, 1.4, 90.5, 90.5, 181),
    Card("l40s", 89, 46068, 520, 864, 1.4, 91.6, 183, 362),
    Card("a100-80gb", 80, 81920, 520, 2039, 9.7, 19.5, 156, 312),
    Card("h100", 90, 81559, 720, 3350, 34, 67, 495, 989),
    Card("h100-pcie", 90, 81559, 640, 2000, 26, 51, 378, 756),
    Card("h100-nvl", 90, 95830, 720, 3900, 30, 60, 418, 835),
    Card("gh200", 90, 97871, 720, 4000, 34, 67, 495, 989),
    Card("h200", 90, 143771, 720, 4800, 34, 67, 495, 989),
    Card("b200", 100, 183359, 820, 7700, 37, 75, 1100, 2250),
)
# Shown when neither the site nor the user names a type. The first is the one in the headline.
USUAL_TYPES = ("h100", "h200", "a100-80gb", "a100-40gb", "l40s", "l4", "t4")

_MIG_PROFILE = re.compile(r"([1-7])g\.([1-9]\d{0,2})gb")
_MIG_SLICES, _A30_SLICES = 7, 4
_MIG_USABLE_SHARE = 0.95  # A "5gb" slice has 4,864 MiB.


def find_card(gpu_type: str) -> Card | None:
    """Reads names like "a100", "A100-80G", "nvidia_h100_80gb_hbm3" and "a100_3g.20gb"."""
    name = gpu_type.lower()
    if profile := _MIG_PROFILE.search(name):
        whole = find_card(_MIG_PROFILE.sub("", name))
        return whole and _slice_of(whole, slices=int(profile[1]), memory_gb=int(profile[2]))
    words = _words(name)
    candidates = [card for card in CARDS if _words(card.name)[0] in words]
    # "h100" is not "h100-nvl", though "a100" may be "a100-40gb".
    candidates = [
        card
        for card in candidates
        if all(word in words or word.isdigit() for word in _words(card.name))
    ]
    return max(candidates, key=lambda card: len({*_words(card.name)} & {*words}), default=None)


def _words(name: str) -> list[str]:
    """The words of "tesla_v100-32gb" are tesla, v100 and 32."""
    words = re.findall(r"[a-z0-9]+", re.sub("rtx|nvidia", " ", name))
    return [re.sub(r"^(\d+)gb?$", r"\1", word) for word in words]


def _slice_of(card: Card, slices: int, memory_gb: int) -> Card:
    share = min(slices / (_A30_SLICES if card.name == "a30" else _MIG_SLICES), 1)
    return replace(
        card,
        name=f"{card.name} {slices}g.{memory_gb}gb",
        memory_mib=round(memory_gb * 1024 * _MIG_USABLE_SHARE),
        bandwidth_gb_s=card.bandwidth_gb_s * share,
        fp64=card.fp64 * share,
        fp32=card.fp32 * share,
        tf32=card.tf32 * share,
        half=card.half * share,
    )
