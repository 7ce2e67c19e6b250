"""The tree of accounts."""

from collections.abc import Mapping

from gputrim.common.config.fair_share import FairShareSettings
from gputrim.common.records.jobs import Account


class AccountTree:
    """The scheduler's accounts where it has any, with the configured ones filling the gaps."""

    def __init__(self, settings: FairShareSettings, scheduler: Mapping[str, Account]) -> None:
        self._classes = settings.classes
        self._accounts = {
            name: Account(name, account.parent, account.weight)
            for name, account in settings.accounts.items()
        } | dict(scheduler)
        self._lineages: dict[str, tuple[str, ...]] = {}

    def weight(self, name: str) -> float:
        account = self._accounts.get(name)
        return account.weight if account else 1.0

    def lineage(self, name: str) -> tuple[str, ...]:
        """The accounts from the top of the tree down to this one."""
        if name not in self._lineages:
            chain = [name]
            while (account := self._accounts.get(chain[-1])) and account.parent:
                if account.parent in chain:
                    break
                chain.append(account.parent)
            self._lineages[name] = tuple(reversed(chain))
        return self._lineages[name]

    def may_use(self, account: str, class_name: str) -> bool:
        named = self._classes.get(class_name)
        return named is not None and (
            not named.accounts or not named.accounts.isdisjoint(self.lineage(account))
        )

    def rank(self, account: str, class_name: str) -> int:
        return self._classes[class_name].rank if self.may_use(account, class_name) else 0
