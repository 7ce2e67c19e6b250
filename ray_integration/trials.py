"""Rightsizes Tune trials by their placement groups. A trial's actor takes what its group holds."""

from dataclasses import replace
from typing import Any

from gputrim.ray_integration import requests
from gputrim.ray_integration.link import link
from gputrim.ray_integration.messages import Submitted
from gputrim.ray_integration.owner import Owner


class Trials:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._reports: dict[str | None, Submitted] = {}
        self._asked: dict[str, Any] = {}  # the original group of each trial that has a smaller one

    def __contains__(self, trial_id: str | None) -> bool:
        return trial_id in self._reports

    def size(self, trial: Any) -> None:
        request = requests.for_trial(trial, self._owner)
        [grant] = link().grants([request])
        self._reports[trial.trial_id] = Submitted(request=request, ticket=grant.ticket)
        if grant.gpus is not None:
            group = self._asked[trial.trial_id] = trial.placement_group_factory
            bundles = [group.bundles[0] | {"GPU": grant.gpus}]
            trial.placement_group_factory = type(group)(bundles, group.strategy)

    def started(self, trial_id: str | None, actor_id: str) -> None:
        report = self._reports[trial_id] = replace(self._reports[trial_id], ids=(actor_id,))
        link().report(report)

    def restore(self, trial: Any) -> bool:
        """Gives a failed trial its original request back. True if it had been trimmed."""
        if not (report := self._reports.get(trial.trial_id)):
            return False
        link().report(replace(report, failed=True))
        if not (group := self._asked.pop(trial.trial_id, None)):
            return False
        trial.placement_group_factory = group
        self._reports[trial.trial_id] = replace(report, is_rerun=True)
        return True
