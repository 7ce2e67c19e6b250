"""Ray Tune's trials."""

from collections.abc import Callable, Mapping
from typing import Any

from gputrim.ray_integration.private.process import wrap


def wrap_trials(*, sized: Callable[[Any], None], failed: Callable[[Any], bool]) -> None:
    """Calls `sized` when a Tune trial has its resources, and `failed` when it has failed.

    If `failed` returns true, that failure is not counted against the trial.
    """
    from ray.tune.experiment.trial import Trial

    def sizing(stock: Any) -> Any:
        def create_placement_group_factory(trial: Any) -> None:
            stock(trial)
            sized(trial)

        return create_placement_group_factory

    def failing(stock: Any) -> Any:
        def handle_error(trial: Any, *args: Any, **kwargs: Any) -> None:
            before = trial.run_metadata.num_failures
            stock(trial, *args, **kwargs)
            if failed(trial):
                trial.run_metadata.num_failures = before

        return handle_error

    wrap(Trial, "create_placement_group_factory", sizing)
    wrap(Trial, "handle_error", failing)


def trainable_of(trial: Any) -> Any:
    """The user's class or function, which Tune wraps in a class of its own."""
    trainable = trial.get_trainable_cls()
    cells = getattr(getattr(trainable, "_trainable_func", None), "__closure__", None) or ()
    functions = (cell.cell_contents for cell in cells if callable(cell.cell_contents))
    return next(functions, trainable)


def trial_id_of(actor_kwargs: Mapping[str, Any]) -> str | None:
    config = actor_kwargs.get("config")
    info = config.get("__trial_info__") if isinstance(config, dict) else None
    return info.trial_id if info else None
