"""`gputrim ray config` and `gputrim ray plan`, as a user runs them."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private import commands, providers
from ray.autoscaler._private.util import prepare_config, validate_config
from typer.testing import CliRunner

from gputrim import plugins
from gputrim.cli.main import build_app
from gputrim.common.config.root import Config
from gputrim.common.errors import GputrimError
from gputrim.ray_integration.autoscaler.cluster_file import read_cluster
from gputrim.ray_integration.autoscaler.provider import Provider
from support.autoscaling import cluster_file, node_type

EXAMPLES = Path(plugins.__file__).parent / "ray"
AWS_PRICES = ["--price=t4-x1=0.53", "--price=t4-x4=3.91", "--price=a100-x8=32.77"]
SHORT_AWS = """
cluster_name: short
provider: {type: aws, region: us-west-2}
head_node_type: head
available_node_types:
  head: {resources: {}, node_config: {InstanceType: m5.large}}
  gpu:
    resources: {}
    node_config: {InstanceType: g5.12xlarge}
    worker_setup_commands: [pip install torch]
"""


def gputrim(*arguments):
    arguments = ["ray", *map(str, arguments)]
    result = CliRunner().invoke(build_app(arguments), arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def convert(path, *options):
    gputrim("config", path, *options)
    return path.with_suffix(".gputrim.yaml")


def plan(path, *options):
    return json.loads(gputrim("plan", path, "--json", *options).stdout)


@pytest.fixture
def aws(tmp_path):
    return Path(shutil.copy(EXAMPLES / "aws.yaml", tmp_path))


@pytest.fixture
def short(tmp_path):
    (tmp_path / "short.yaml").write_text(SHORT_AWS)
    return tmp_path / "short.yaml"


@pytest.mark.parametrize("cloud", ["aws", "gcp", "azure", "local"])
def test_an_example_converts_passes_rays_validation_and_keeps_all_it_said(tmp_path, cloud):
    path = Path(shutil.copy(EXAMPLES / f"{cloud}.yaml", tmp_path))
    text = path.read_text()
    output = convert(path)
    before = prepare_config(yaml.safe_load(text))
    after = prepare_config(yaml.safe_load(output.read_text()))
    validate_config(after)
    assert path.read_text() == text
    assert output.read_text().startswith("# An ordinary file")
    assert after["provider"]["gputrim"]["wraps"] == {"type": cloud}
    for key in before.keys() - {"provider", "file_mounts"}:
        is_list = key.endswith("_commands")
        kept = [line for line in after[key] if "gputrim" not in line] if is_list else after[key]
        assert kept == before[key]


def test_converting_again_changes_only_what_is_stated(aws):
    output = convert(aws, *AWS_PRICES, "--mode=enforce")
    again = gputrim("config", output, "--price=t4-x1=0.6", "-o", "-").stdout
    assert again == output.read_text().replace("price_per_hour: 0.53", "price_per_hour: 0.6")


def test_no_file_is_replaced_unasked(aws):
    original, output = aws.read_text(), convert(aws)
    output.write_text(edited := output.read_text() + "# my note\n")
    for target in (aws, output):
        with pytest.raises(GputrimError, match="--force"):
            gputrim("config", aws, "--output", target)
    assert (aws.read_text(), output.read_text()) == (original, edited)
    assert "my note" not in convert(aws, "--force").read_text()


def test_a_private_file_gives_a_private_copy(aws):
    aws.chmod(0o600)
    assert convert(aws).stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + SHORT_AWS.replace("\n", "\r\n"),
        "---" + SHORT_AWS.replace("  ", "    "),
        "cluster_name: repeated" + SHORT_AWS,
        json.dumps(yaml.safe_load(SHORT_AWS)),
    ],
)
def test_how_a_file_was_saved_makes_no_difference(short, saved):
    expected = yaml.safe_load(convert(short).read_text())
    short.write_text(saved, newline="")
    assert yaml.safe_load(convert(short, "--force").read_text()) == expected


def test_commands_that_head_and_workers_share_by_an_anchor_are_told_apart(short):
    short.write_text(SHORT_AWS + "head_setup_commands: &both [ls]\nworker_setup_commands: *both\n")
    after = yaml.safe_load(convert(short).read_text())
    assert len(after["head_setup_commands"]) == len(after["worker_setup_commands"]) == 2


def test_every_node_installs_this_very_gputrim(short):
    after = yaml.safe_load(convert(short).read_text())
    ((remote, local),) = after["file_mounts"].items()
    (wheel,) = Path(local).iterdir()
    own = after["available_node_types"]["gpu"]["worker_setup_commands"]
    for setup in (after["head_setup_commands"], after["worker_setup_commands"], own):
        assert setup[-1].startswith(f"pip install {remote}{wheel.name} ")
    assert "gputrim/ray_integration/autoscaler/provider.py" in zipfile.ZipFile(wheel).namelist()


def test_the_service_gets_prices_and_gpu_memory_from_the_file(short):
    output = convert(short, "--price=gpu=5.60", "--mode=enforce")
    config = Config.model_validate(read_cluster(output).site_settings())
    assert (config.scheduler, config.mode) == ("ray", "enforce")
    assert config.prices.by_gpu_type == {"A10G": 1.4}
    assert config.ray.gpu_memory_mib == {"A10G": 23028}


def test_what_is_missing_is_pointed_out(tmp_path):
    said = gputrim("config", cluster_file(tmp_path, {"mine": node_type(1)})).stderr
    assert "No price for mine" in said
    assert "GPU memory is not known for mine" in said


def test_ray_up_can_bootstrap_a_wrapped_provider(tmp_path):
    output = convert(Path(shutil.copy(EXAMPLES / "local.yaml", tmp_path)))
    written = yaml.safe_load(output.read_text())
    resolved = commands._bootstrap_config(written, no_config_cache=True)
    assert written["provider"].items() <= resolved["provider"].items()


def test_a_clouds_own_steps_see_the_file_as_it_was_and_their_changes_are_kept(aws, monkeypatch):
    class Cloud:
        @staticmethod
        def bootstrap_config(cluster):
            assert cluster["provider"] == {"type": "aws", "region": "us-east-1"}
            cluster["provider"]["subnet"] = "found"
            return cluster

    written = yaml.safe_load(convert(aws).read_text())
    monkeypatch.setitem(providers._NODE_PROVIDERS, "aws", lambda provider: Cloud)
    assert Provider.bootstrap_config(written)["provider"] == written["provider"] | {
        "subnet": "found"
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no provider.type"),
        ("- a list", "no provider.type"),
        ("provider: [", "not valid YAML"),
        ("provider: {type: kuberay}", "but not kuberay"),
        (SHORT_AWS + "max_worker: 3", "'max_worker' was unexpected"),
        (SHORT_AWS + "setup_commands:", "Ray would refuse it"),
        (SHORT_AWS.replace("type: head", "type: boss"), "head_node_type"),
        (SHORT_AWS.replace("type: aws", "type: external, gputrim: {}"), "gputrim, wraps"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(short, text, cause):
    short.write_text(text)
    with pytest.raises(GputrimError, match=cause):
        gputrim("config", short)
    assert list(short.parent.iterdir()) == [short]


def test_a_plan_is_the_same_before_and_after_conversion(aws):
    expected = {
        "stock": {"nodes": {"a100-x8": 1}, "cost_per_hour": 32.77, "unplaced": 0},
        "gputrim": {"nodes": {"t4-x1": 8}, "cost_per_hour": 4.24, "unplaced": 0},
    }
    assert plan(aws, "--demand=8x1", *AWS_PRICES) == expected
    assert plan(convert(aws, *AWS_PRICES), "--demand=8x1") == expected


def test_a_plan_counts_what_stock_rays_nodes_cannot_run(tmp_path):
    path = cluster_file(tmp_path, {"quad": node_type(4, max_workers=99)}, max_workers=99)
    bills = plan(path, "--demand=100x0.6", "--price=quad=4")
    assert bills["gputrim"] == {"nodes": {"quad": 25}, "cost_per_hour": 100, "unplaced": 0}
    assert bills["stock"]["unplaced"] == 100 - 4 * bills["stock"]["nodes"]["quad"]


def test_a_plan_knows_common_machines_and_every_part_of_a_demand(short):
    demands = ["--demand=3x0.5,cpus=24,type=A10G", "--demand=5x1,type=H100"]
    bill = plan(short, *demands, "--price=gpu=$5")["gputrim"]
    assert bill == {"nodes": {"gpu": 2}, "cost_per_hour": 10, "unplaced": 5}


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--demand=8", "write it like 8x1"),
        ("--demand=2x1.5", "whole GPUs"),
        ("--demand=2x0", "asks for nothing"),
        ("--demand=2x1,memory=8", "not a size"),
        ("--price=gpus=1", "did you mean gpu"),
        ("--price=gpu=0,53", "like 0.53"),
        ("--price=gpu=-1", "like 0.53"),
        ("--price=gpu=nan", "like 0.53"),
        ("--price=head=1", "add --price gpu=USD"),
    ],
)
def test_a_bad_option_is_refused_with_its_cause(short, option, cause):
    with pytest.raises(GputrimError, match=cause):
        plan(short, "--demand=1x1", option)
