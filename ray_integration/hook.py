"""Puts gputrim between user code and Ray. Whatever goes wrong here, the call goes on unchanged.

Every worker loads this module, so all that only GPU work needs is imported on first use.
"""

import threading
from functools import cache
from typing import Any

import ray

from gputrim.ray_integration.notices import stepping_aside
from gputrim.ray_integration.owner import metadata_from_environment
from gputrim.ray_integration.private import process, tune
from gputrim.ray_integration.versions import TRUST_VARIABLE, is_known

_submitters: dict[object, Any] = {}  # for the session that this process is in
_starting = threading.Lock()  # two would each tell the service that they are this driver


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
        if options.get("num_gpus") and not options.get("get_if_exists") and (ours := _submitter()):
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
    return _submitters and _submitters.get(process.session())


def _submitter() -> Any:
    session = process.session()
    if session and session not in _submitters:
        with _starting:
            if session not in _submitters:
                _submitters.clear()
                _submitters[session] = _new_submitter(session)
    return _submitters.get(session)


def _new_submitter(session: object) -> Any:
    try:
        from gputrim.ray_integration.submitter import Submitter

        return Submitter(session)
    except Exception as error:
        stepping_aside(error)
        return None
