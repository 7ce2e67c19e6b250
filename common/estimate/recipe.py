"""A Hugging Face model and how it is used, for an estimate without a script."""

import importlib.util
import json
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from gputrim.common.errors import GputrimError
from gputrim.common.estimate.dry_run import Limits, trace_own_program
from gputrim.common.estimate.trace import CannotEstimateError, Trace

_MAX_CONFIG_BYTES = 16 * 2**20


class Use(StrEnum):
    TRAIN = "train"
    LORA = "lora"
    INFER = "infer"


class Precision(StrEnum):
    FP32 = "fp32"
    AMP = "amp"
    BF16 = "bf16"


class Optimizer(StrEnum):
    ADAMW = "adamw"
    SGD = "sgd"


@dataclass(frozen=True)
class Recipe:
    use: Use = Use.TRAIN
    batch: int = 1
    seq_len: int | None = None
    precision: Precision = Precision.FP32
    optimizer: Optimizer = Optimizer.ADAMW
    checkpointing: bool = False
    lora_rank: int = 16


def trace_model(model: Path, recipe: Recipe, limits: Limits) -> Trace:
    path = model / "config.json" if model.is_dir() else model
    config = _read_config(path)
    if config.get("quantization_config"):
        raise CannotEstimateError("it is a quantized model")
    for package in ("torch", "transformers", *(["peft"] if recipe.use is Use.LORA else [])):
        if not importlib.util.find_spec(package):
            raise GputrimError(
                f"--model needs {package}: install gputrim with its `estimate` extra"
            )
    program = Path(__file__).with_name("recipe_program.py")
    return trace_own_program(program, [str(path), json.dumps(asdict(recipe))], limits)


def _read_config(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file() or path.stat().st_size > _MAX_CONFIG_BYTES:
            raise GputrimError(
                f"{path} is not a model's config.json; --model takes that file, or its folder"
            )
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise GputrimError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise GputrimError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise GputrimError(f'{path} is not a Hugging Face config: it has no "model_type"')
    return config
