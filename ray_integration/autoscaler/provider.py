"""The external node provider that a cluster YAML names."""

import logging
from collections.abc import Callable
from typing import Any

from gputrim.ray_integration.autoscaler.settings import KEY, unwrapped
from gputrim.ray_integration.private import launcher

logger = logging.getLogger("ray.gputrim")
Cluster = dict[str, Any]


class Provider:
    """Making one gives the cluster's own provider, so no call to the cloud passes through gputrim.

    Ray makes it inside the autoscaler's process, which is the moment to take over node choice.
    """

    def __new__(cls, provider_config: dict[str, Any], cluster_name: str) -> Any:
        try:
            _take_over()
        except Exception:
            logger.exception("gputrim could not start, so Ray chooses nodes as usual.")
        own = unwrapped(provider_config)
        return launcher.provider_class(own)(own, cluster_name)

    @staticmethod
    def bootstrap_config(cluster_config: Cluster) -> Cluster:
        return _as_unwrapped(cluster_config, lambda own: own.bootstrap_config)

    @staticmethod
    def fillout_available_node_types_resources(cluster_config: Cluster) -> Cluster:
        return _as_unwrapped(cluster_config, lambda own: own.fillout_available_node_types_resources)


def _as_unwrapped(cluster: Cluster, step: Callable[[Any], Callable[[Cluster], Cluster]]) -> Cluster:
    wrapper = {key: cluster["provider"][key] for key in ("type", "module", KEY)}
    own = unwrapped(cluster["provider"])
    result = step(launcher.provider_class(own))({**cluster, "provider": own})
    return {**result, "provider": result["provider"] | wrapper}


def _take_over() -> None:
    match launcher.running_autoscaler():
        case 1:
            logger.warning("gputrim needs autoscaler v2. Under v1, Ray chooses nodes as usual.")
        case 2:
            # Imported here, so that `ray up` needs no solver and a fault in it stops nothing.
            from gputrim.ray_integration.autoscaler import priced

            priced.install()
