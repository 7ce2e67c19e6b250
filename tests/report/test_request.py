import ast
import shlex
from dataclasses import replace

import pytest

from gputrim.common.records.jobs import Resources
from gputrim.common.report.request import ray_options, sbatch_line

ASKED = Resources(gpus=8, gpu_type="a100", cpus=32, host_memory_mib=262144, nodes=2)


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"gpus": 4}, "--gres=gpu:a100:2"),
        ({"gpus": 5}, "--gpus=a100:5"),
        ({"gpus": 4, "nodes": 1}, "--nodes=1 --gres=gpu:a100:4"),
        ({"gpus": 0}, "--gres=none"),
        ({"cpus": 64}, "--gres=gpu:a100:4 --cpus-per-gpu=8"),
        ({"host_memory_mib": 60000}, "--gres=gpu:a100:4 --mem=30G"),
        ({"time_limit_s": 3661}, "--gres=gpu:a100:4 --time=01:02:00"),
        ({"time_limit_s": 10 * 86400}, "--gres=gpu:a100:4 --time=10-00:00:00"),
        ({"gpus": 0.1, "gpu_memory_mib": 7000, "nodes": 1}, "--nodes=1 --gres=shard:7"),
    ],
)
def test_the_line_names_the_gpus_and_what_changed(changes, options):
    assert sbatch_line(replace(ASKED, **changes), ASKED) == f"sbatch {options}"


def test_a_gpu_type_stays_one_word_in_a_shell_and_one_string_in_python():
    odd = Resources(gpus=1, gpu_type="a'; echo $(id)")
    assert shlex.split(sbatch_line(odd)) == ["sbatch", f"--gres=gpu:{odd.gpu_type}:1"]
    call = ast.parse(ray_options(odd).removeprefix("@"), mode="eval").body
    assert [keyword.value.value for keyword in call.keywords] == [1, odd.gpu_type]


def test_a_share_on_ray_is_a_fraction():
    assert ray_options(Resources(gpus=0.25, cpus=1), Resources(gpus=1, cpus=1)) == (
        "@ray.remote(num_gpus=0.25)"
    )
