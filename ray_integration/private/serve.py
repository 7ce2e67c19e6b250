"""Ray Serve's controller."""

import copy
from typing import Any

import ray

REPLICA_CLASS_PREFIX = "ServeReplica:"  # then "APPLICATION:DEPLOYMENT"
_NEVER_S = 10 * 365 * 86400.0
_TIMEOUT_S = 30


def scale_down(replica_class: str, replicas: int) -> None:
    """Stops replicas through Serve, whose autoscaler brings them back for the next request.

    Serve's public interfaces can only redeploy a whole application, so this runs in its controller.
    """

    def in_controller(controller: Any) -> None:
        from ray.serve.config import AutoscalingConfig

        replica_sets = controller.deployment_state_manager._deployment_states
        [key] = [key for key in replica_sets if key.to_replica_actor_class_name() == replica_class]
        deployment, replica_set = key.name, replica_sets[key]
        state = controller.application_state_manager._application_states[key.app_name]
        info = state._target_state.deployment_infos[deployment]
        config = copy.deepcopy(info.deployment_config)
        # With so low a target, one request brings a fixed deployment back to its full count.
        scaling = config.autoscaling_config or AutoscalingConfig(
            max_replicas=config.num_replicas,
            target_ongoing_requests=1e-6,
            upscale_delay_s=0,
            downscale_delay_s=_NEVER_S,
        )
        if scaling.min_replicas:
            scaling.min_replicas, scaling.downscale_to_zero_delay_s = 0, _NEVER_S
        config.autoscaling_config = scaling
        info = state._target_state.deployment_infos[deployment] = info.update(config)
        kept = max(replica_set.target_num_replicas - replicas, 0)
        state.apply_deployment_info(deployment, info)
        replica_set.autoscale(kept)

    controller = ray.get_actor("SERVE_CONTROLLER_ACTOR", namespace="serve")
    ray.get(controller.__ray_call__.remote(in_controller), timeout=_TIMEOUT_S)
