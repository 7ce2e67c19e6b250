"""Every call into the private parts of Ray's v2 autoscaler."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import ray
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
from gputrim.ray_integration.autoscaler.planner import Planner
from gputrim.ray_integration.autoscaler.plugs import PLUG_LABEL, PlugHolder
from gputrim.ray_integration.autoscaler.settings import KEY, AutoscalerSettings
from gputrim.ray_integration.autoscaler.stranded import Plug
from gputrim.ray_integration.autoscaler.view import (
    GPU,
    Group,
    LabelRule,
    Machine,
    NodeKind,
    Phase,
    Shape,
    Strategy,
    View,
)
from gputrim.ray_integration.private import Gcs
from gputrim.ray_integration.versions import is_known

logger = logging.getLogger("ray.gputrim")

_LAUNCH_FAILURES = ("ALLOCATION_FAILED", "ALLOCATION_TIMEOUT", "RAY_INSTALL_FAILED")


def install() -> None:
    """From its first update on, the autoscaler that is being built asks gputrim."""
    update = Autoscaler.update_autoscaling_state

    def first_update(autoscaler: Any) -> Any:
        Autoscaler.update_autoscaling_state = update
        try:
            reader = autoscaler._config_reader
            autoscaler._scheduler = PricedScheduler(
                autoscaler._scheduler,
                lambda: reader.get_cached_autoscaling_config().get_provider_config()[KEY],
                autoscaler._gcs_client.address,
            )
        except Exception:
            logger.exception("gputrim could not start, so Ray chooses nodes as usual.")
        return update(autoscaler)

    Autoscaler.update_autoscaling_state = first_update


class _HeldUpdate:
    """Holds back what Ray would tell its users, until the work that has no place is added."""

    def log_cluster_scheduling_update(self, **fields: Any) -> None:
        self.fields = fields


class PricedScheduler:
    """Chooses nodes itself. Ray's scheduler still enforces the limits and retires idle nodes."""

    def __init__(self, stock: Any, read_settings: Callable[[], Any], gcs_address: str) -> None:
        self._stock, self._read_settings = stock, read_settings
        self._gcs = Gcs(gcs_address)
        self._update = _HeldUpdate()
        self._limits = ResourceDemandScheduler(self._update)
        self._planner = Planner()
        self._plugs = PlugHolder(gcs_address)
        self._failed_at: dict[str, float] = {}
        self._said: set[str] = set()

    def schedule(self, request: Any) -> Any:
        try:
            settings = AutoscalerSettings.model_validate(self._read_settings())
            if is_known(ray.__version__, settings.trusted_ray_version):
                return self._schedule(request, settings)
            self._say_once(
                f"gputrim was not tested with Ray {ray.__version__}, so Ray chooses nodes as "
                f"usual. To overrule this, set provider.{KEY}.trusted_ray_version."
            )
        except Exception:
            self._say_once("gputrim failed, so Ray chooses nodes as usual.", with_error=True)
            self._planner = Planner()
        self._hold([])
        return self._stock.schedule(request)

    def _schedule(self, request: Any, settings: AutoscalerSettings) -> Any:
        self._note_failures(request)
        prices = {name: each.price_per_hour for name, each in settings.node_types.items()}
        view = self._with_cards(view_of(request, prices, self._failed_at))
        nodes = Counter(machine.kind for machine in view.machines)
        for_sale = (kind for kind in view.kinds if kind.max_nodes > nodes[kind.name])
        unpriced = [kind.name for kind in for_sale if kind.price_per_hour is None]
        if unpriced and (view.shapes or view.groups):
            self._say_once(f"gputrim has no price for {', '.join(unpriced)}, and goes by size.")
        choice, plugs = self._planner.step(view)
        self._hold(plugs)
        reply = carry_out(self._limits, request, view, choice)
        if events := self._stock._event_logger:
            events.log_cluster_scheduling_update(
                **self._update.fields
                | {
                    "infeasible_requests": reply.infeasible_resource_requests,
                    "infeasible_gang_requests": reply.infeasible_gang_resource_requests,
                }
            )
        return reply

    def _hold(self, plugs: list[Plug]) -> None:
        try:
            self._plugs.hold(plugs)
        except OSError:
            self._say_once("gputrim could not reserve stranded fractions.", with_error=True)

    def _say_once(self, message: str, *, with_error: bool = False) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning(message, exc_info=with_error)

    def _note_failures(self, request: Any) -> None:
        """Remembered here because Ray forgets instances that have ended."""
        for instance in filter(None, (each.im_instance for each in request.current_instances)):
            for event in instance.status_history:
                if Instance.InstanceStatus.Name(event.instance_status) in _LAUNCH_FAILURES:
                    before = self._failed_at.get(instance.instance_type, 0)
                    self._failed_at[instance.instance_type] = max(before, event.timestamp_ns / 1e9)

    def _with_cards(self, view: View) -> View:
        """Asks the nodes that are partly used which cards their workers hold."""
        partly_used = {
            machine.id
            for machine in view.machines
            if machine.total.get(GPU, 0) > max(1, machine.available.get(GPU, 0))
            and machine.available.get(GPU)
        }
        if not partly_used or not (view.shapes or view.groups):
            return view
        workers = self._gcs.workers([node for node in self._gcs.nodes() if node.id in partly_used])
        machines = (
            replace(m, cards=free_cards(m.total, m.available, workers.get(m.id, ())))
            for m in view.machines
        )
        return replace(view, machines=tuple(machines))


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
        at=time.time(),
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
