import json
import subprocess
import sys

import pytest

from support.dry_runs import need_torch
from support.wheel import ROOT

LLAMA = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "vocab_size": 32_000,
}
LLAMA_WEIGHTS = 2 * 32_000 * 1024 + 4 * 16 * 1024**2


def estimate(folder, *arguments):
    command = [sys.executable, "-m", "gputrim.cli", "estimate", "--time-limit", "20m"]
    return subprocess.run(
        [*command, *map(str, arguments)], cwd=folder, capture_output=True, text=True
    )


def estimate_model(folder, config, options):
    need_torch()
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    result = estimate(folder, "--model", ".", "--json", *options.split())
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_example(tmp_path):
    need_torch()
    example = ROOT / "examples/train_classifier.py"
    result = estimate(tmp_path, "--", sys.executable, example, "--batch", 128)
    assert "#GPUTRIM gpu-memory=" in result.stdout, result.stderr
    assert "such as its loss, were invented" in result.stdout
    assert "scaled from batch 128" in result.stdout
    assert not any(tmp_path.iterdir())


def test_training_a_model_and_its_largest_batch(tmp_path):
    options = "--gpu l4 --seq-len 512 --precision amp --batch"
    result = estimate_model(tmp_path, LLAMA, f"{options} 3")
    weights_mib = LLAMA_WEIGHTS * 4 / 2**20
    assert result["split_mib"]["weights"] == pytest.approx(weights_mib, abs=1)
    assert result["split_mib"]["optimizer"] == pytest.approx(2 * weights_mib, abs=1)
    assert result["gpu_memory_mib"] < result["gpu_memory_bound_mib"]
    assert result["step_ms"] > 0

    largest = estimate_model(tmp_path, LLAMA, f"{options} {result['largest_batch']}")
    assert largest["fits"] == "yes"
    assert largest["gpu_memory_mib"] > 0.85 * largest["card_memory_mib"]


def test_lora_keeps_state_only_for_its_adapters(tmp_path):
    options = "--mode lora --precision bf16 --seq-len 512 --checkpointing"
    split = estimate_model(tmp_path, LLAMA, options)["split_mib"]
    assert split["weights"] == pytest.approx(LLAMA_WEIGHTS * 2 / 2**20, abs=2)
    assert split["optimizer"] == 2  # Two moments of 4 layers x 2 projections x 2 x 16 x 1,024.


def test_inference_with_an_image_model(tmp_path):
    result = estimate_model(tmp_path, {"model_type": "vit"}, "--mode infer --batch 64")
    assert result["split_mib"]["optimizer"] == result["split_mib"]["gradients"] == 0
    assert result["split_mib"]["weights"] == pytest.approx(327, abs=1)
    assert result["step_ms"] > 0


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ("", "", "give either a command"),
        ("", "--batch 4 -- python train.py", "a program's own options go after its name"),
        ("", "-- train.py", "cannot run 'train.py': no such program"),
        ("", "-- false", "failed (exit status 1) before it was seen to import PyTorch"),
        ("", "-- true", "was not seen to import PyTorch"),
        ("", "--memory-limit lots -- true", "--memory-limit: 'lots' is not a size"),
        ("", "--model org/name", "org/name is not a model's config.json"),
        ("{", "--model .", "config.json is not valid JSON"),
        ("[]", "--model .", 'it has no "model_type"'),
        ('{"model_type": "x", "quantization_config": {"bits": 4}}', "--model .", "quantized"),
    ],
)
def test_bad_input_is_named(tmp_path, config, arguments, message):
    (tmp_path / "config.json").write_text(config)
    result = estimate(tmp_path, *arguments.split())
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr
