"""Ray's v2 autoscaler: its requests as views, and choices as its replies."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ray.autoscaler.v2.autoscaler import Autoscaler
from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingNode, SchedulingRequest
from ray.autoscaler.v2.schema import AutoscalerInstance
from ray.core.generated import instance_manager_pb2
from ray.core.generated.autoscaler_pb2 import NodeStatus, ResourceRequest, ResourceRequestByCount
from ray.core.generated.common_pb2 import LabelSelectorOperator
from ray.core.generated.instance_manager_pb2 import Instance

from gputrim.ray_integration.autoscaler.cards import free_cards
from gputrim.ray_integration.autoscaler.choice import Choice, unused_machine
from gputrim.ray_integration.autoscaler.cluster_file import Cluster
from gputrim.ray_integration.autoscaler.plugs import PLUG_LABEL
from gputrim.ray_integration.autoscaler.view import (
    Group,
    LabelRule,
    Machine,
    NodeKind,
    Phase,
    Shape,
    Strategy,
    View,
)

logger = logging.getLogger("ray.gputrim")

_LAUNCH_FAILURES = ("ALLOCATION_FAILED", "ALLOCATION_TIMEOUT", "RAY_INSTALL_FAILED")


def replace_scheduler(make: Callable[[Any, Callable[[], Any], str], Any]) -> None:
    """From its first update on, the autoscaler that is being built asks what `make` gives.

    That is given Ray's scheduler, a way to read the provider block, and the head's address.
    """
    update = Autoscaler.update_autoscaling_state

    def first_update(autoscaler: Any) -> Any:
        Autoscaler.update_autoscaling_state = update
        try:
            reader = autoscaler._config_reader
            autoscaler._scheduler = make(
                autoscaler._scheduler,
                lambda: reader.get_cached_autoscaling_config().get_provider_config(),
                autoscaler._gcs_client.address,
            )
        except Exception:
            logger.exception("gputrim could not start, so Ray chooses nodes as usual.")
        return update(autoscaler)

    Autoscaler.update_autoscaling_state = first_update


class Limits:
    """Ray's scheduler, left with enforcing the limits and retiring idle nodes."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock
        self._scheduler = ResourceDemandScheduler(self)
        self._update: dict[str, Any] = {}

    def carry_out(self, request: Any, view: View, choice: Choice) -> Any:
        reply = carry_out(self._scheduler, request, view, choice)
        if events := self._stock._event_logger:
            unplaced = {
                "infeasible_requests": reply.infeasible_resource_requests,
                "infeasible_gang_requests": reply.infeasible_gang_resource_requests,
            }
            events.log_cluster_scheduling_update(**self._update | unplaced)
        return reply

    def log_cluster_scheduling_update(self, **fields: Any) -> None:
        """Holds back what Ray would tell its users, until the work that has no place is added."""
        self._update = fields


def launch_failures(request: Any) -> Iterator[tuple[str, int]]:
    """Each node type that could not be launched, with the stamp of the event."""
    for instance in filter(None, (each.im_instance for each in request.current_instances)):
        for event in instance.status_history:
            if Instance.InstanceStatus.Name(event.instance_status) in _LAUNCH_FAILURES:
                yield instance.instance_type, event.timestamp_ns


def view_of(
    request: Any, prices: Mapping[str, float | None], failed_at: Mapping[str, float]
) -> View:
    kinds = {
        name: NodeKind(
            name=name,
            resources=config.resources,
            labels=config.labels,
            min_nodes=config.min_worker_nodes,
            max_nodes=config.max_worker_nodes,
            price_per_hour=prices.get(name),
            failed_at=failed_at.get(name),
        )
        for name, config in request.node_type_configs.items()
    }
    machines = (_machine(instance, kinds) for instance in request.current_instances)
    groups = map(_group, request.gang_resource_requests)
    constraints = request.cluster_resource_constraints
    return View(
        at=time.monotonic(),
        kinds=tuple(kinds.values()),
        max_nodes=request.max_num_nodes,
        machines=tuple(filter(None, machines)),
        shapes=_shapes(request.resource_requests),
        groups=tuple(group for group in groups if not _is_plug(group)),
        floor=_shapes(each for one in constraints for each in one.resource_requests),
    )


def _machine(instance: Any, kinds: Mapping[str, NodeKind]) -> Machine | None:
    if not SchedulingNode.is_schedulable(instance):
        return None
    kind, node = instance.im_instance.instance_type, instance.ray_node
    if instance.im_instance.status != Instance.RAY_RUNNING:
        return unused_machine(kinds[kind]) if kind in kinds else None
    if node is None:
        return None
    total, available = dict(node.total_resources), dict(node.available_resources)
    return Machine(
        id=node.node_id.hex(),
        kind=kind,
        phase=Phase.IDLE if node.status == NodeStatus.IDLE else Phase.BUSY,
        total=total,
        # What is free in the object store changes all the time, and no work asks for it.
        available={name: free for name, free in available.items() if name != "object_store_memory"},
        labels={**node.labels, **node.dynamic_labels},
        cards=free_cards(total, available),
    )


def _shape(request: Any) -> Shape:
    selectors = (
        frozenset(
            LabelRule(
                rule.label_key,
                frozenset(rule.label_values),
                rule.operator == LabelSelectorOperator.LABEL_OPERATOR_NOT_IN,
            )
            for rule in selector.label_constraints
        )
        for selector in request.label_selectors
    )
    return Shape.of(request.resources_bundle, *selectors)


def _shapes(requests: Iterable[Any]) -> Counter[Shape]:
    shapes: Counter[Shape] = Counter()
    for each in requests:
        shapes[_shape(each.request)] += each.count
    return +shapes


def _group(gang: Any) -> Group:
    requests = (
        gang.bundle_selectors[0].resource_requests if gang.bundle_selectors else gang.requests
    )
    bundles = tuple(map(_shape, requests))
    for constraint in (each for request in requests for each in request.placement_constraints):
        if constraint.HasField("anti_affinity"):
            return Group(bundles, Strategy.SEPARATE_NODES, constraint.anti_affinity.label_name)
        return Group(bundles, Strategy.ONE_NODE)
    return Group(bundles)


def _is_plug(group: Group) -> bool:
    selectors = (selector for bundle in group.bundles for selector in bundle.selectors)
    return any(rule.key == PLUG_LABEL for selector in selectors for rule in selector)


def carry_out(limits: Any, request: Any, view: View, choice: Choice) -> Any:
    """Gives Ray's scheduler the choice as each type's minimum, in place of the demand."""
    nodes = Counter(machine.kind for machine in view.machines)
    configs = {}
    for name, config in request.node_type_configs.items():
        wanted = nodes[name] + choice.launch[name] if choice.launch[name] else choice.keep[name]
        least = min(max(config.min_worker_nodes, wanted), config.max_worker_nodes)
        configs[name] = replace(config, min_worker_nodes=least)
    reply = limits.schedule(
        replace(
            request,
            node_type_configs=configs,
            resource_requests=[],
            gang_resource_requests=[],
        )
    )
    requests = {_shape(each.request): each.request for each in request.resource_requests}
    reply.infeasible_resource_requests = [requests[shape] for shape in choice.unplaced.elements()]
    dropped = Counter(choice.unplaced_groups)
    for gang in request.gang_resource_requests if dropped else ():
        if dropped[group := _group(gang)]:
            dropped[group] -= 1
            reply.infeasible_gang_resource_requests.append(gang)
    return reply


def dry_request(cluster: Cluster, shapes: Counter[Shape]) -> Any:
    """What Ray's scheduler would be given if this work waited on a cluster with only its head."""
    configs = {
        name: NodeTypeConfig(
            name=name,
            min_worker_nodes=each.min_workers,
            max_worker_nodes=each.max_workers + (name == cluster.head_type),
            resources=dict(each.resources),
            labels=dict(each.labels),
        )
        for name, each in cluster.node_types.items()
    }
    head = Instance(
        instance_id="head",
        instance_type=cluster.head_type,
        node_kind=instance_manager_pb2.NodeKind.HEAD,
        status=Instance.ALLOCATED,
    )
    return SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs=configs,
        max_num_nodes=cluster.max_workers + 1,
        current_instances=[AutoscalerInstance(im_instance=head)],
        resource_requests=[
            ResourceRequestByCount(
                request=ResourceRequest(resources_bundle=dict(shape.resources)), count=count
            )
            for shape, count in shapes.items()
        ],
    )


def stock_launches(request: Any) -> Counter[str]:
    reply = ResourceDemandScheduler().schedule(request)
    return Counter({launch.instance_type: launch.count for launch in reply.to_launch})
