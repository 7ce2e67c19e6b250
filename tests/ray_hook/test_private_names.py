"""Only `ray_integration/private` uses what Ray does not promise to keep."""

import ast
import re
from pathlib import Path

from gputrim import cli, ray_integration, sandbox

PRIVATE_MODULE = re.compile(r"ray(\.\w+)*\.(_[^_]|core\b|dashboard\b|v2\b)")
PRIVATE_NAME = re.compile(r"_[^_]|__ray_(?!ready__)")


def private_uses(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from filter(PRIVATE_MODULE.match, (prefix + each.name for each in node.names))
        elif isinstance(node, ast.Attribute) and is_anothers_private(node):
            yield ast.unparse(node)


def is_anothers_private(attribute):
    return PRIVATE_NAME.match(attribute.attr) and ast.unparse(attribute.value) != "self"


def test_each_way_to_use_a_private_name_is_seen():
    source = "import ray._raylet\nfrom ray import _private\nf._function, self._own, ray.get"
    assert list(private_uses(source)) == ["ray._raylet", "ray._private", "f._function"]


def test_no_other_module_uses_one():
    package = Path(ray_integration.__file__).parent
    paths = [path for path in package.rglob("*.py") if path.parent.name != "private"]
    for other in (cli, sandbox):
        paths += Path(other.__file__).parent.glob("*ray*.py")
    assert len(paths) > 40
    assert {path.name: uses for path in paths if (uses := [*private_uses(path.read_text())])} == {}
