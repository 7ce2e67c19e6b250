"""What a batch script says to gputrim, and what it shows about how it would take a trim."""

import re
from dataclasses import dataclass

from gputrim.common.units import parse_size_mib

PONG = "gputrim: the submit process answers"  # to "#GPUTRIM ping"

# Patterns begin with plain text where they can, which makes a search ten times as fast.
_DIRECTIVE = re.compile(r"#(?<![^\s;]#)(?:(?i:gputrim)|[ \t]+GPUTRIM)\b:?([^\n#]*)")
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_SRUN = re.compile(r"srun(?<![\w-]srun)\b([^\n;&|]*)")
_STEP_OPTION = re.compile(r"(?<![\w-])(?:--(?:gres|gpu|tres-|(?:cpus|mem|ntasks)-per-gpu)|-G)")
_SETS_STEP_GPUS = re.compile(r"S(?:LURM|RUN)_(?:GRES|GPUS\w*|TRES_PER_TASK)=")
_READS_REQUEST = re.compile(r"SLURM_(?:GPUS(?:_PER_\w+)?|(?:CPUS|MEM)_PER_GPU|TRES_PER_TASK)\b")
_PICKS_CARDS = re.compile(r"CUDA_VISIBLE_DEVICES=|cuda:[1-9]")
_STARTS_RAY = re.compile(r"ray(?<!\wray)(?:\s+(?:start|symmetric-run)\b|\.init\()")
# Programs that size themselves to the card, with the setting that stops them doing so.
_FILLS_CARD = [
    (name, re.compile(rf"(?:{sign})(?![a-z])"), cure and re.compile(cure))
    for name, sign, cure in (
        ("vLLM", "vllm", None),
        ("SGLang", "sglang", None),
        (
            "JAX",
            "jax(?<![a-z]jax)|flax",
            r"xla_python_client_(?:preallocate\W+false|allocator\W+platform)",
        ),
        ("TensorFlow", "tensorflow", r"tf_force_gpu_allow_growth\W+true"),
        (
            "a search for the largest batch",
            r"auto_(?:find|scale)_batch_size|batch[-_]size[= ]auto|batch=-1",
            None,
        ),
    )
]


@dataclass(frozen=True, slots=True, kw_only=True)
class Directives:
    off: bool = False
    gpu_memory_mib: int | None = None
    ping: bool = False  # `gputrim doctor` asks whether anyone is there
    problem: str | None = None  # it might have been meant as "off", so it counts as that


@dataclass(frozen=True, slots=True, kw_only=True)
class Hazards:
    """Each completes "not applied, because"."""

    to_any_trim: str | None = None
    to_fewer_gpus: str | None = None
    to_sharing: str | None = None


def read_directives(script: str) -> Directives:
    off, ping, memory_mib = False, False, None
    for line in _DIRECTIVE.findall(script):
        text = re.sub(r"(gpu[-_]memory)\s*=?\s*", "gpu-memory=", line.lower())
        for word in re.sub(r"(?<=\d)\s+(?=[kmgt]i?b?\b)", "", text).split():
            name, _, value = word.removeprefix("--").partition("=")
            if name == "gpu-memory":
                try:
                    memory_mib = parse_size_mib(value)
                except ValueError as error:
                    return Directives(off=True, problem=str(error)[-200:])
                if not memory_mib:
                    return Directives(off=True, problem="gpu-memory must be more than nothing")
            elif name in ("off", "ping") and not value:
                off, ping = off or name == "off", ping or name == "ping"
            else:
                return Directives(
                    off=True, problem=f"{word[:40]!r} is not 'off' or 'gpu-memory=12G'"
                )
    return Directives(off=off, gpu_memory_mib=memory_mib, ping=ping)


def find_hazards(script: str, arguments: str = "") -> Hazards:
    code = _COMMENT.sub("", script).replace("\\\n", " ") + "\n" + arguments
    to_any_trim = to_sharing = None
    if _steps_ask_for_gpus(code):
        to_any_trim = "its srun steps ask for GPUs themselves; plain srun inherits the job's"
    elif found := _READS_REQUEST.search(code):
        to_any_trim = f"it reads {found[0][:40]}; SLURM_GPUS_ON_NODE would stay true"
    elif program := _card_filler(code.lower()):
        to_any_trim = f"it starts {program}, which sizes itself to the card's memory"
    if _STARTS_RAY.search(code):
        to_sharing = "it hosts a Ray cluster, which takes the whole card as its own"
    picks = "it picks its cards by number" if _PICKS_CARDS.search(code) else None
    return Hazards(to_any_trim=to_any_trim, to_fewer_gpus=picks, to_sharing=to_sharing)


def _card_filler(code: str) -> str | None:
    for name, sign, cure in _FILLS_CARD:
        if sign.search(code) and not (cure and cure.search(code)):
            return name
    return None


def _steps_ask_for_gpus(code: str) -> bool:
    """`srun --gpus=1 train` does, and `srun python train.py --gpus=1` does not."""
    commands = _SRUN.findall(code)
    if commands and _SETS_STEP_GPUS.search(code):
        return True
    if not commands or not _STEP_OPTION.search(code):
        return False
    for command in commands:
        may_be_value = False
        for word in command.split():
            is_option = word.startswith("-")
            # A variable in an option's place may hold any option that the script spells out.
            if _STEP_OPTION.match(word) or (word.lstrip('"').startswith("$") and not may_be_value):
                return True
            if not is_option and not may_be_value:
                break
            may_be_value = is_option and "=" not in word
    return False
