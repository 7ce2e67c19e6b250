"""Ray's fake provider, which notes each launch and has no nodes of a type marked sold out."""

import functools
import uuid
from pathlib import Path

from ray._private import parameter, services
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.tags import TAG_RAY_USER_NODE_TYPE


class RecordingProvider(FakeMultiNodeProvider):
    def __init__(self, provider_config, cluster_name):
        super().__init__(provider_config, cluster_name)
        # Ray 2.52 attaches a driver to any node at the head's address, even one about to go.
        parameter.RayParams = functools.partial(parameter.RayParams, node_ip_address="127.0.0.2")
        services.write_node_ip_address = lambda *_: None  # drivers would read the worker's

    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        if node_config.get("sold_out"):
            raise RuntimeError("InsufficientInstanceCapacity")
        name = tags[TAG_RAY_USER_NODE_TYPE]
        for _ in range(count):
            # Noted first, so that a test sees a node that is still on its way.
            note = Path.home() / f"launched.{name}.{uuid.uuid4().hex}"
            note.touch()
            try:
                super().create_node_with_resources_and_labels(
                    node_config, tags, 1, resources, labels
                )
            except Exception:
                note.unlink()  # on a loaded machine a node may fail to start
                raise
