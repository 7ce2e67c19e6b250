"""The plain PyTorch loop that `gputrim estimate --model` runs dry: `CONFIG RECIPE_JSON`."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from gputrim.common.estimate.probe.reporting import refuse

_STEPS = 4
# Model classes by what their labels are. A config that names none of them gets the first that
# its type has: BERT can be causal too, but it is trained masked.
_LABEL_FOR_EACH_TOKEN = (
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
)
_LABEL_FOR_EACH_SAMPLE = (
    auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
)


def _class_names(tables: Any, model_type: str) -> list[str]:
    entries = [table[model_type] for table in tables if model_type in table]
    return [name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)]


def _load_config(path: Path) -> Any:
    settings = json.loads(path.read_bytes())
    model_type = settings["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        refuse(
            f"transformers {transformers.__version__} has no model type {model_type!r}, and "
            "--model runs no code from a model's folder; estimate your script instead"
        )
    config = transformers.CONFIG_MAPPING[model_type].from_dict(settings | {"use_cache": False})
    if config.is_encoder_decoder:  # Which token it is changes no shape.
        config.decoder_start_token_id = 0
    return config


def _build(config: Any, recipe: dict[str, Any]) -> Any:
    names = _class_names((*_LABEL_FOR_EACH_TOKEN, *_LABEL_FOR_EACH_SAMPLE), config.model_type)
    if not names:
        refuse(
            f"--model knows text models and image classifiers, and {config.model_type} is neither"
        )
    name = next((name for name in config.architectures or () if name in names), names[0])
    dtype = torch.bfloat16 if recipe["precision"] == "bf16" else torch.float32
    with torch.device("cuda"):
        return getattr(transformers, name)._from_config(config, dtype=dtype)


def _batch(model: Any, recipe: dict[str, Any]) -> dict[str, Any]:
    config, batch, length = model.config, recipe["batch"], recipe["seq_len"]
    labels = torch.zeros(batch, dtype=torch.long, device="cuda")
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        shape = (batch, config.num_channels, *((side, side) if isinstance(side, int) else side))
        return {
            "pixel_values": torch.randn(shape, dtype=model.dtype, device="cuda"),
            "labels": labels,
        }
    if model.main_input_name != "input_ids":
        refuse(f"--model cannot make up the model's {model.main_input_name}; estimate your script")
    if not length:
        refuse("a text model's memory depends on the length of its input: give --seq-len")
    tokens = torch.randint(config.get_text_config().vocab_size, (batch, length), device="cuda")
    if type(model).__name__ in _class_names(_LABEL_FOR_EACH_TOKEN, config.model_type):
        labels = tokens
    if recipe["use"] == "infer" and not config.is_encoder_decoder:
        return {"input_ids": tokens}
    return {"input_ids": tokens, "labels": labels}


def _with_adapters(model: Any, rank: int) -> Any:
    import peft

    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    targets = usual.get(model.config.model_type, "all-linear")
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=targets))


def main(config_path: Path, recipe: dict[str, Any]) -> None:
    model = _build(_load_config(config_path), recipe)
    batch = _batch(model, recipe)
    trains = recipe["use"] != "infer"
    if not trains and "pixel_values" in batch:
        del batch["labels"]
    if trains and recipe["checkpointing"]:
        if not model.supports_gradient_checkpointing:
            refuse(f"{type(model).__name__} has no gradient checkpointing")
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    if recipe["use"] == "lora":
        model = _with_adapters(model, recipe["lora_rank"])
    model.train(trains)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if trains and recipe["optimizer"] == "adamw":
        optimizer = torch.optim.AdamW(weights)
    elif trains:
        optimizer = torch.optim.SGD(weights, momentum=0.9)

    mixed = torch.autocast("cuda", torch.bfloat16, enabled=recipe["precision"] == "amp")
    for _ in range(_STEPS):
        with torch.set_grad_enabled(trains), mixed:
            loss = model(**batch).get("loss")
        if trains:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        del loss


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), json.loads(sys.argv[2]))
    except Exception as error:
        refuse(f"the model in {sys.argv[1]} does not run so: {' '.join(str(error).split())}")
