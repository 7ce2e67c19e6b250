"""Two ways to step into other people's code."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Patch = Callable[[Any], None]


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces `owner.name` with the decorated function, which gets the original first."""
    original = getattr(owner, name)

    def replace(replacement: Callable[..., Any]) -> None:
        @wraps(original, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, wrapper)

    return replace


def after_import(name: str, patch: Patch) -> None:
    """Patches a module if and when the program imports it."""
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, patch))


class _Watcher:
    def __init__(self, name: str, patch: Patch) -> None:
        self._name = name
        self._patch = patch
        self._is_searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:

            @around(spec.loader, "exec_module")
            def _(execute: Any, module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self._patch(module)

        return spec
