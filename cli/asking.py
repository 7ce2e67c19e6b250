"""Where the reading commands get their answers."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from gputrim.common.config.root import Config
from gputrim.common.service.client import ServiceClient, ServiceUnavailableError

if TYPE_CHECKING:
    from gputrim.common.store.store import Store

T = TypeVar("T")


def ask(
    config: Config, from_service: Callable[[ServiceClient], T], from_store: Callable[["Store"], T]
) -> T:
    """The service knows who may see what. Without it, whoever can open the store may see all."""
    try:
        return from_service(ServiceClient(config))
    except ServiceUnavailableError:
        if not config.store.url and not os.access(config.sqlite_path, os.R_OK):
            raise
    from gputrim.common.store.store import Store

    return from_store(Store.open(config, create=False))
