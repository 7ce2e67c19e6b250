"""From a trace to advice: the figures for each GPU type, and the type to choose."""

from collections.abc import Sequence
from dataclasses import dataclass

from gputrim.common.config.service import Prices
from gputrim.common.errors import GputrimError
from gputrim.common.estimate.cards import CARDS, USUAL_TYPES, Card, find_card
from gputrim.common.estimate.memory import Fit, MemoryModel, Peak, is_replayed
from gputrim.common.estimate.probe.protocol import Arithmetic, Gap, Work
from gputrim.common.estimate.step_time import StepTime, step_time
from gputrim.common.estimate.trace import CannotEstimateError, Trace


@dataclass(frozen=True)
class Offer:
    gpu_type: str
    card: Card | None
    price_per_hour: float | None


@dataclass(frozen=True)
class Option:
    """The program on one GPU type."""

    gpu_type: str
    card: Card
    peak: Peak
    step: StepTime | None
    cost_per_1000_steps: float | None


@dataclass(frozen=True)
class Estimate:
    trace: Trace
    options: Sequence[Option]
    left_out: dict[str, str]  # GPU types, and why they have no figures.
    gaps: Sequence[Gap]

    @property
    def cheapest(self) -> Option | None:
        costs = [
            (option.cost_per_1000_steps, at)
            for at, option in enumerate(self.options)
            if option.peak.fit is Fit.YES and option.cost_per_1000_steps is not None
        ]
        return self.options[min(costs)[1]] if costs else None

    @property
    def headline(self) -> Option:
        """The cheapest type that fits, else the first that fits best."""
        best_first = list(Fit)
        return self.cheapest or min(self.options, key=lambda o: best_first.index(o.peak.fit))

    def bound_mib(self, option: Option) -> int | None:
        return None if self.gaps else option.peak.bound_mib

    @property
    def request_mib(self) -> int | None:
        """A request for memory names no type, so it must hold on every type that could get it."""
        fit = self.headline.peak.fit
        if self.gaps or fit is Fit.NO:
            return None
        return max(option.peak.bound_mib for option in self.options if option.peak.fit is fit)


def offers(prices: Prices, wanted: Sequence[str]) -> list[Offer]:
    """The types asked for, else those that the site has priced, else some usual ones."""
    priced = [Offer(name, find_card(name), price) for name, price in prices.by_gpu_type.items()]
    found = []
    for name in dict.fromkeys(wanted):
        if not (card := find_card(name)):
            known = ", ".join(card.name for card in CARDS)
            raise GputrimError(f"--gpu {name!r} is not a known GPU type; choose from {known}")
        same_card = (offer.price_per_hour for offer in priced if offer.card == card)
        found.append(Offer(name, card, prices.by_gpu_type.get(name, next(same_card, None))))
    if found:
        return found
    if any(offer.card for offer in priced):
        return priced
    return [*(Offer(name, find_card(name), None) for name in USUAL_TYPES), *priced]


def size(trace: Trace, on: Sequence[Offer]) -> Estimate:
    memory = MemoryModel(trace)
    options, left_out = [], {}
    for offer in on:
        if not offer.card:
            left_out[offer.gpu_type] = "its specifications are not known"
        elif reason := _why_not(trace, offer.card):
            left_out[offer.gpu_type] = reason
        else:
            step, price = step_time(trace, offer.card), offer.price_per_hour
            cost = step.ms / 3600 * price if step and price is not None else None
            options.append(
                Option(offer.gpu_type, offer.card, memory.peak_on(offer.card), step, cost)
            )
    if not options:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in left_out.items())
        raise CannotEstimateError(f"no GPU type suits it ({reasons})")
    gaps = trace.gaps if is_replayed(trace.allocator_settings) else [*trace.gaps, Gap.ALLOCATOR]
    return Estimate(trace, options, left_out, gaps)


def _why_not(trace: Trace, card: Card) -> str | None:
    """A dry run makes the choices of an Ampere or later card."""
    if card.is_ampere_or_later:
        return None
    if any(trace.uses(work, Arithmetic.BF16) for work in Work):
        return "it has no bfloat16"
    return "it has no flash attention" if trace.uses(Work.ATTENTION, Arithmetic.FP16) else None
