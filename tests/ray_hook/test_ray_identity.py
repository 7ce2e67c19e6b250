import argparse
import dataclasses
import textwrap

import numpy as np
import pytest

from gputrim.ray_integration.identity import Program, digest


@dataclasses.dataclass
class Settings:
    batch_size: int
    output_dir: str = "out"


def fit(config=None, size=1, *rest, seed=0, model="vit", model_id=None, lr=0.1, **more):
    pass


def call(*args, **kwargs):
    return digest(Program(fit).describe(args, kwargs))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (call(seed=1, lr=0.1), call(seed=2, lr=0.3)),
        (call(shard_index=1, output_dir="a"), call(shard_index=2, output_dir="b")),
        (call(None, 8, model="a"), call(model="a", size=8, config=None)),
        (call({"batch": 8, "seed": 1}), call({"seed": 2, "batch": 8})),
        (call(Settings(8, "a")), call(Settings(8, "b"))),
        (call(np.zeros((8, 3))), call(np.ones((8, 3)))),
        (call(list(range(100))), call(list(range(100, 200)))),
        (call(size=np.int64(4), seed=np.int64(1)), call(size=np.int64(4), seed=np.int64(2))),
        (call(index=np.int64(1)), call(index=np.int64(2))),
    ],
)
def test_the_same_workload(one, other):
    assert one == other


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (call(size=8), call(size=64)),
        (call(model="llama-7b"), call(model="llama-70b")),
        (call(model_id="llama-7b"), call(model_id="llama-70b")),
        (call(None, 1, 2), call(None, 1, 3)),
        (call({"net": {"width": 1}}), call({"net": {"width": 2}})),
        (call(Settings(8)), call(Settings(64))),
        (call(np.zeros((8, 3))), call(np.zeros((64, 3)))),
        (call(np.zeros(8, "float16")), call(np.zeros(8, "float32"))),
        (call(list(range(100))), call(list(range(120)))),
        (call(output=1024), call(output=4096)),
        (
            call(argparse.Namespace(batch=1, **{f"a{n}": n for n in range(150)})),
            call(argparse.Namespace(batch=2, **{f"a{n}": n for n in range(150)})),
        ),
    ],
)
def test_another_workload(one, other):
    assert one != other


SCRIPT = """
BATCH, OUTPUT_DIR = 8, "first"

def build():
    return 512

def fit():
    "Trains."
    return build() * BATCH, OUTPUT_DIR  # a comment

class Model:
    def load(self):
        return build() * BATCH
"""


@pytest.mark.parametrize("name", ["fit", "Model"])
@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("# a comment", "# another\n\n", True),
        ('"Trains."', '"Fits."', True),
        ('"first"', '"second"', True),
        ("= 8", "= 64", False),
        ("512", "4096", False),
        ("* BATCH", "+ BATCH", False),
    ],
)
def test_an_edit_makes_a_new_workload_only_if_it_may_change_the_need(name, old, new, same):
    def code_digest(script):
        module = {"__name__": "script"}
        exec(textwrap.dedent(script), module)
        return Program(module[name]).digest

    assert (code_digest(SCRIPT) == code_digest(SCRIPT.replace(old, new))) is same


def test_a_value_that_holds_itself_is_described():
    loop = []
    loop.append(loop)
    assert call(loop) != call([])
