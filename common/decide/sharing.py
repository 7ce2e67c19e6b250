"""How large a share of a card a job needs, and what sharing costs it."""

from gputrim.common.config.rightsize import RightsizeSettings

# Processes on a card take turns. If turns fell at random, a job's GPU phases would stretch by
# its neighbours' busy share. They bunch up in queues, and switching costs time, so the model
# allows half as much again. It is an assumption: no real card has been measured.
_QUEUEING = 1.5


def slowdown(busy: float, neighbours_busy: float) -> float:
    """A job that is 20% busy, beside neighbours that are 60% busy in all, takes 1.18x as long."""
    return 1 + _QUEUEING * busy * neighbours_busy


def share_of_card(
    need_mib: float, busy: float | None, card_mib: int, settings: RightsizeSettings
) -> float:
    """The smallest share that covers memory and busy time. Above 1, the card is too small.

    Neighbours fill the rest of the card and are at most as busy as their shares are large, so a
    larger share also buys less slowdown: at the default 1.25x, a job that is 25% busy needs a
    third of the card. With `busy` unknown the share covers memory alone.
    """
    for_memory = need_mib / max(card_mib - settings.driver_reserve_mib, 1)
    if not busy:
        return for_memory
    for_speed = 1 - (settings.max_slowdown - 1) / (_QUEUEING * busy)
    return max(for_memory, busy, for_speed)
