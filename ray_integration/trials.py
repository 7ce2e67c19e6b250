"""Rightsizes Tune trials by their placement groups. A trial's actor takes what its group holds."""

from dataclasses import replace
from typing import Any

from gputrim.ray_integration import requests
from gputrim.ray_integration.link import link
from gputrim.ray_integration.messages import Started
from gputrim.ray_integration.owner import Owner


class Trials:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._attempts: dict[str | None, Started] = {}
        self._asked: dict[str, Any] = {}  # the original group of each trial that has a smaller one

    def __contains__(self, trial_id: str | None) -> bool:
        return trial_id in self._attempts

    def size(self, trial: Any) -> None:
        [grant] = link().grants([requests.for_trial(trial, self._owner)])
        self._attempts[trial.trial_id] = Started(grant.ticket, id="")
        if grant.gpus is not None:
            group = self._asked[trial.trial_id] = trial.placement_group_factory
            bundles = [group.bundles[0] | {"GPU": grant.gpus}]
            trial.placement_group_factory = type(group)(bundles, group.strategy)

    def started(self, trial_id: str | None, actor_id: str) -> None:
        attempt = self._attempts[trial_id] = replace(self._attempts[trial_id], id=actor_id)
        link().started.append(attempt)

    def restore(self, trial: Any) -> bool:
        """Gives a failed trial its original request back. True if it had been trimmed."""
        if not (attempt := self._attempts.get(trial.trial_id)):
            return False
        link().started.append(replace(attempt, failed=True))
        if not (group := self._asked.pop(trial.trial_id, None)):
            return False
        trial.placement_group_factory = group
        self._attempts[trial.trial_id] = replace(attempt, is_rerun=True)
        return True
