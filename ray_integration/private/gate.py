"""One more keyword argument on any remote call, which its function never sees."""

from functools import cache
from typing import Any

import ray

from gputrim.ray_integration.private.process import wrap

GATE_ARGUMENT = "__gputrim_gate__"


@cache
def allow_gate_argument() -> None:
    """Lets any remote call in this driver take the gate as one more keyword argument."""

    def ignoring(stock: Any) -> Any:
        def validate_args(parameters: Any, args: Any, kwargs: dict[str, Any]) -> None:
            stock(parameters, args, {k: v for k, v in kwargs.items() if k != GATE_ARGUMENT})

        return validate_args

    wrap(ray._common.signature, "validate_args", ignoring)


def gate_value() -> type:
    """What an open gate resolves to. Unpickling it makes the worker drop the argument.

    It is pickled by value, so the work runs even in an environment that lacks gputrim.
    """
    argument = GATE_ARGUMENT

    def drop_gate_argument() -> None:
        from ray._common import signature

        stock = signature.recover_args
        if not hasattr(stock, argument):

            def recover_args(flattened: list[Any]) -> tuple[list[Any], dict[str, Any]]:
                args, kwargs = stock(flattened)
                kwargs.pop(argument, None)
                return args, kwargs

            setattr(recover_args, argument, True)
            signature.recover_args = recover_args

    class Open:
        def __reduce__(self) -> tuple[Any, ...]:
            return drop_gate_argument, ()

    return Open
