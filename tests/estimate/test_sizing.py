import pytest

from gputrim.common.config.root import Config
from gputrim.common.errors import GputrimError
from gputrim.common.estimate import presentation, sizing
from gputrim.common.estimate.cards import CARDS, find_card
from gputrim.common.estimate.probe.batch_order import unlucky_ratio
from gputrim.common.estimate.probe.protocol import Gap
from gputrim.common.report.terminal import show
from gputrim.slurm_integration.submit.script import read_directives
from support.dry_runs import made_up_trace

SITE = {"prices": {"by_gpu_type": {"l4": 0.5, "a100_80gb": 2, "h100": 4, "mi300x": 3, "t4": 0.1}}}


def estimate(trace, settings=SITE, gpus=()):
    config = Config.model_validate(settings)
    return sizing.size(trace, sizing.offers(config.prices, gpus)), config


def as_json(trace, settings=SITE, gpus=()):
    return presentation.as_json(*estimate(trace, settings, gpus))


@pytest.mark.parametrize(
    ("gpu_type", "card"),
    [
        *((card.name, card.name) for card in CARDS),
        ("a100", "a100-40gb"),
        ("A100-80G", "a100-80gb"),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb"),
        ("nvidia_h100_80gb_hbm3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("Tesla_V100-PCIE-32GB", "v100-32gb"),
        ("rtx4090", "rtx-4090"),
        ("a100_3g.20gb", "a100-40gb 3g.20gb"),
        ("a1000", None),
        ("1g.10gb", None),
        ("", None),
    ],
)
def test_schedulers_names_for_cards(gpu_type, card):
    assert getattr(find_card(gpu_type), "name", None) == card


def test_the_peak_is_the_reserve_and_the_context():
    result = as_json(made_up_trace(), gpus=["h100"])
    assert result["gpu_memory_mib"] == 5720 == sum(result["split_mib"].values())
    assert (result["split_mib"]["weights"], result["split_mib"]["activations"]) == (1000, 4000)
    assert 5720 < result["gpu_memory_bound_mib"] < 5720 * 1.15
    assert result["step_ms"] == pytest.approx(100 / (989 * 0.65) * 1000, rel=0.01)


def test_the_cheapest_type_is_by_the_step_and_must_fit():
    assert as_json(made_up_trace())["cheapest_gpu_type"] == "h100"  # 8 times an L4, in both
    dear_h100 = {"prices": {"by_gpu_type": {"l4": 0.5, "h100": 8}}}
    assert as_json(made_up_trace(), dear_h100)["cheapest_gpu_type"] == "l4"
    assert as_json(made_up_trace(activations_mib=30_000), dear_h100)["cheapest_gpu_type"] == "h100"


def test_no_type_is_cheapest_without_prices():
    result = as_json(made_up_trace(), {})
    assert (result["gpu_type"], result["cheapest_gpu_type"]) == ("h100", None)


def test_a_named_type_gets_the_sites_price_for_that_card():
    assert as_json(made_up_trace(), gpus=["A100-80G"])["cost_per_1000_steps"] > 0


def test_types_without_figures_say_why():
    assert as_json(made_up_trace())["gpu_types_left_out"] == {
        "mi300x": "its specifications are not known",
        "t4": "it has no bfloat16",
    }
    with pytest.raises(GputrimError, match="'h1000' is not a known GPU type; choose from t4"):
        as_json(made_up_trace(), gpus=["h1000"])


def test_the_largest_batch_fits_and_leaves_little():
    largest = as_json(made_up_trace(), gpus=["l4"])["largest_batch"]
    fits = [
        as_json(made_up_trace(activations_mib=500 * batch), gpus=["l4"])["fits"]
        for batch in (largest, largest + 3, largest + 8)
    ]
    assert fits == ["yes", "barely", "no"]


def test_what_fits_nowhere_gets_no_request():
    result = as_json(made_up_trace(weights_mib=200_000))
    assert (result["fits"], result["largest_batch"], result["request"]) == ("no", 0, None)


@pytest.mark.parametrize(
    "uncovered", [{"gaps": [Gap.EVALUATION]}, {"allocator_settings": "max_split_size_mb:128"}]
)
def test_a_gap_takes_away_the_bound_and_the_request(uncovered, capsys):
    result = as_json(made_up_trace(**uncovered))
    assert result["request"] is None
    assert [option["gpu_memory_bound_mib"] for option in result["gpu_types"]] == [None] * 3
    show(presentation.terminal_parts(*estimate(made_up_trace(**uncovered))))
    assert f"No bound, because {result['no_bound_because'][0]}" in capsys.readouterr().out


def test_the_bound_allows_for_an_unlucky_order_of_batches():
    sizes = list(range(100, 0, -1))
    assert unlucky_ratio([8] * 5, [8] * 100) == 1
    assert unlucky_ratio(sizes[::-1], sizes[::-1]) == 1, "ascending is the worst order"
    assert unlucky_ratio([100], sizes[::-1]) == sum(sizes) / 100
    assert 6 < unlucky_ratio(sizes, sizes) < 9

    def bound_mib(**changes):
        trace = made_up_trace(shapes_vary=True, unlucky_order_ratio=2, **changes)
        return as_json(trace)["gpu_memory_bound_mib"]

    assert bound_mib() > 1000 + 2 * 4000 + 720
    assert bound_mib(allocator_settings="expandable_segments:True") < 7000


def test_the_submit_hook_reads_the_request_and_it_covers_every_type():
    result = as_json(made_up_trace())
    stated_mib = read_directives(f"#!/bin/sh\n{result['request']}\n").gpu_memory_mib
    bound_mib = max(option["gpu_memory_bound_mib"] for option in result["gpu_types"])
    assert bound_mib <= stated_mib < bound_mib + 1024


def test_on_ray_the_request_is_rays(capsys):
    show(presentation.terminal_parts(*estimate(made_up_trace(), {"scheduler": "ray"})))
    shown = capsys.readouterr().out
    assert "GPUTRIM=7G" in shown
    assert '@ray.remote(**gpu(memory="7G"))' in shown
