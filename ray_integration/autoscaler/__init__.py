"""Cost-aware node choice inside Ray's own autoscaler. It needs no gputrim service."""
