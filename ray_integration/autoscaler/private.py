"""The names that benchmarks/autoscaling.py imports from here."""

from gputrim.ray_integration.private.autoscaler import *  # noqa: F403
