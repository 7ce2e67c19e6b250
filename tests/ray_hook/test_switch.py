"""How the hook gets into a process, and stays out of the way where it cannot work."""

import os
import subprocess
import sys

import pytest

from gputrim.ray_integration.hook_path import HOOK_DIR

IS_HOOKED = "print(hasattr(ray.remote_function.RemoteFunction._remote, 'stock'))"


def python(code, *folders, flags=()):
    path = os.pathsep.join(map(str, (HOOK_DIR, *folders)))
    return subprocess.run(
        [sys.executable, *flags, "-c", code],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    )


@pytest.fixture
def future_ray(tmp_path):
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray/__init__.py").write_text("__version__ = '3.0.0'\ndef init(): return 'stock'\n")
    return tmp_path


@pytest.mark.parametrize("first", ["os", "gputrim.ray_integration.api"])
def test_importing_ray_is_enough_and_costs_a_worker_no_heavy_import(first):
    done = python(f"import {first}, ray, sys\n{IS_HOOKED}\nprint('httpx' in sys.modules)")
    assert (done.stdout.split(), done.stderr) == (["True", "False"], "")


def test_an_unknown_release_is_left_alone_and_that_is_said_once(future_ray):
    done = python("import ray; print(ray.init(), ray.init())", future_ray)
    assert done.stdout == "stock stock\n"
    assert done.stderr.count("not tested with Ray 3.0.0") == 1


def test_an_interpreter_without_gputrim_is_not_disturbed(future_ray):
    done = python("import sitecustomize, ray; print(ray.init())", future_ray, flags=["-S"])
    assert (done.stdout, done.stderr) == ("stock\n", "")


def test_the_sites_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    assert python("pass", tmp_path).stdout == "theirs\n"


def test_a_size_that_is_not_one_is_refused_where_it_is_written():
    python("""
import pytest
from gputrim.ray_integration.api import gpu
for memory in ("12", "0G", "on", "", "-1G", 12):
    with pytest.raises(ValueError, match="12G"):
        gpu(memory=memory)
""")
