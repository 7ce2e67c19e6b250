"""Puts gputrim between user code and Ray. Whatever goes wrong here, the call goes on unchanged.

Every worker loads this module, so all that only GPU work needs is imported on first use.
"""

from functools import cache, lru_cache
from typing import Any

import ray

from gputrim.ray_integration.notices import stepping_aside
from gputrim.ray_integration.owner import metadata_from_environment
from gputrim.ray_integration.private import calls, process, tune
from gputrim.ray_integration.versions import TRUST_VARIABLE, is_known


@cache
def install() -> None:
    if not is_known(ray.__version__):
        process.wrap(ray, "init", _complaining)
        return
    process.add_job_metadata(metadata_from_environment)
    process.wrap_submissions(_rightsizing)
    process.before_disconnecting(_settle)
    process.wrap(ray, "cancel", _cancelling)


@cache
def install_for_tune() -> None:
    if is_known(ray.__version__):
        tune.wrap_trials(sized=_trial_sized, failed=_trial_failed)


def _complaining(stock: Any) -> Any:
    def init(*args: Any, **kwargs: Any) -> Any:
        stepping_aside(
            f"it was not tested with Ray {ray.__version__}; "
            f"{TRUST_VARIABLE}={ray.__version__} overrules this"
        )
        return stock(*args, **kwargs)

    return init


def _rightsizing(stock: Any) -> Any:
    def remote(target: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        # With get_if_exists, Ray comes here again if it has to make the actor.
        ours = options.get("num_gpus") and not options.get("get_if_exists") and _submitter()
        if ours and not calls.is_unusual(target):
            return ours.submit((stock, target, args or (), kwargs or {}, options))
        return stock(target, args, kwargs, **options)

    return remote


def _cancelling(stock: Any) -> Any:
    def cancel(ray_waitable: Any, *, force: bool = False, recursive: bool = True) -> Any:
        # Ray cannot force an actor call, which is what a trimmed task is to its caller.
        if force and (ours := _submitter_in_use()) and ours.supervision.kill(ray_waitable):
            force = False
        return stock(ray_waitable, force=force, recursive=recursive)

    return cancel


def _settle() -> None:
    if ours := _submitter_in_use():
        ours.supervision.settle()


def _trial_sized(trial: Any) -> None:
    try:
        if "GPU" in trial.placement_group_factory.required_resources and (ours := _submitter()):
            ours.trials.size(trial)
    except Exception as error:
        stepping_aside(error)


def _trial_failed(trial: Any) -> bool:
    return bool((ours := _submitter_in_use()) and ours.trials.restore(trial))


def _submitter_in_use() -> Any:
    return _submitter_for.cache_info().currsize and _submitter()


def _submitter() -> Any:
    session = process.session()
    return session and _submitter_for(session)


@lru_cache(1)
def _submitter_for(_session: object) -> Any:
    try:
        from gputrim.ray_integration.submitter import Submitter

        return Submitter()
    except Exception as error:
        stepping_aside(error)
        return None
