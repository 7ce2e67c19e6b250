"""Where the reading commands get their answers. Only the way that is taken is imported."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from gputrim.common.config.root import Config

if TYPE_CHECKING:
    from gputrim.common.service.client import ServiceClient
    from gputrim.common.store.store import Store

T = TypeVar("T")


def ask(
    config: Config, from_service: Callable[["ServiceClient"], T], from_store: Callable[["Store"], T]
) -> T:
    """The service knows who may see what. Without it, whoever can open the store may see all."""
    has_store = config.store.url or os.access(config.sqlite_path, os.R_OK)
    if config.service.url or os.access(config.api_socket, os.F_OK) or not has_store:
        from gputrim.common.service.client import ServiceClient, ServiceUnavailableError

        try:
            return from_service(ServiceClient(config))
        except ServiceUnavailableError:
            if not has_store:
                raise
    from gputrim.common.store.store import Store

    return from_store(Store.open(config, create=False))
