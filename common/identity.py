"""Workload identity: the same user running the same thing.

Anything that might change what a job needs makes a new workload, which is merely unknown for a
few runs. Only what surely does not is ignored: comments, spacing, seeds and where output goes.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gputrim.common.records.jobs import Workload

_QUOTED_OR_COMMENT = re.compile(r"""(\\.|'[^']*'|"(?:\\.|[^"\\])*+")|(?<!\S)#[^\n]*""", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:\{(\w+|[@*])(?::?-[^{}]{0,200})?\}|([A-Za-z_]\w*|[\d@*]))")
_WORD = re.compile(r"[^\s;&|<>]+|>+|[;&|<\n]")
_SEPARATORS = frozenset(";&|\n")
_NUMBER = re.compile(r"[-+.\de]+")
_PROGRAM = re.compile(r"\.(py|sh|jl|r|m|ipynb|sif)$", re.IGNORECASE)
_SHIFT = re.compile(r"\b(shift|getopts)\b")
_LONGEST_VALUE = 1024
_UNQUOTE = str.maketrans("", "", "'\"")

_SEED_OR_LABEL = re.compile(
    r"(.*[._])?(seed|random_state|master_port|(run|exp|experiment|job)_?(name|id))"
    r"|wandb[._](name|project|group|tags|notes)|comment"
)
_OUTPUT = re.compile(
    r"(.*[._])?(out|outputs?|logs?|logging|save|results?|work|run|exp|tensorboard|wandb)"
    r"[._]?(dir|path|file|folder|prefix|root|to)|out|output|log"
)


def identify(
    key: bytes,
    user: str,
    *,
    script: str = "",
    argv: Sequence[str] = (),
    context: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
) -> Workload:
    """`argv` is the script's arguments or, with no script, the whole command.

    `context` is whatever else tells workloads apart, such as the working directory.
    `environment` gives the values of variables that the script mentions.
    """
    code = _QUOTED_OR_COMMENT.sub(r"\1", script.replace("\r\n", "\n")).replace("\\\n", " ")
    text = _with_values(code, argv, environment or {})
    words = list(_significant(_WORD.findall(text.translate(_UNQUOTE))))
    return Workload(
        key=_digest(key, [user, *context, "", *words]),
        family=_digest(key, [user, *_programs(words)]),
    )


def is_incidental(name: str, value: str) -> bool:
    """Whether the setting `name` is a seed, a label or a place for output."""
    name = name.lstrip("-+").lower().replace("-", "_")
    if _SEED_OR_LABEL.fullmatch(name):
        return True
    if name == "o":  # also short for "optimizer"
        return "/" in value or ("." in value and not _NUMBER.fullmatch(value))
    return bool(_OUTPUT.fullmatch(name)) and not _NUMBER.fullmatch(value)


def _with_values(code: str, argv: Sequence[str], environment: Mapping[str, str]) -> str:
    """Puts arguments where the script uses them, so that `--seed $1` is seen to be a seed."""
    values = {**environment, **{str(n): value for n, value in enumerate(argv, 1)}}
    values["@"] = values["*"] = " ".join(argv)
    # Hashed when long, so that a script that repeats a variable cannot make the text explode.
    values = {n: v if len(v) <= _LONGEST_VALUE else _digest(b"", [v]) for n, v in values.items()}
    used = set()

    def value(match: re.Match[str]) -> str:
        used.add(name := match[1] or match[2])
        return values.get(name, match[0])

    text = _VARIABLE.sub(value, code)
    # After a `shift`, a number no longer says which argument it is.
    if not _SHIFT.search(code):
        argv = [] if used & {"@", "*"} else [a for n, a in enumerate(argv, 1) if str(n) not in used]
    return text + "\n" + " ".join(argv)


def _significant(words: Sequence[str]) -> Iterator[str]:
    previous = "\n"
    for word in words:
        if word in _SEPARATORS:
            if previous not in _SEPARATORS:
                yield "\n"
        elif "=" in word:
            name, _, value = word.partition("=")
            yield name if is_incidental(name, value) else word
        elif word[0] == "-":
            yield word
        elif previous[0] == ">" or previous == "tee":
            pass
        elif previous[0] != "-" or "=" in previous or not is_incidental(previous, word):
            yield word
        previous = word


def _programs(words: Sequence[str]) -> list[str]:
    pairs = list(zip(["\n", *words], words, strict=False))
    scripts = [
        word.rpartition("/")[2]
        for previous, word in pairs
        if "=" not in word and (previous == "-m" or _PROGRAM.search(word))
    ]
    return scripts or [word for previous, word in pairs if previous == "\n" and "=" not in word]


def _digest(key: bytes, parts: Iterable[str]) -> str:
    text = "\0".join(parts).encode(errors="backslashreplace")
    return hashlib.blake2b(text, key=key, digest_size=10).hexdigest()
