"""Ray's fake provider, which notes each launch and has no nodes of a type marked sold out."""

from pathlib import Path

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.tags import TAG_RAY_USER_NODE_TYPE


class RecordingProvider(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        if node_config.get("sold_out"):
            raise RuntimeError("InsufficientInstanceCapacity")
        with (Path.home() / "launched").open("a") as launched:
            launched.write(f"{tags[TAG_RAY_USER_NODE_TYPE]}\n" * count)
        super().create_node_with_resources_and_labels(node_config, tags, count, resources, labels)
