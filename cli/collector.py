"""Python's garbage collector, for commands that hold millions of records."""

import gc


def collect_less_often() -> None:
    """At 10,000 GPUs, the default spends a third of each look searching records for cycles."""
    gc.set_threshold(50_000)
