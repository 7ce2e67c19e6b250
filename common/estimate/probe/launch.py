"""Starts the probe, once the program has imported PyTorch."""

import atexit
import os
import threading
from typing import Any

import torch

from .hooks import around
from .protocol import STARTED_FILE
from .reporting import orders, refuse

_OLDEST_TORCH = "2.6"


def launch() -> None:
    orders().file(STARTED_FILE).touch()
    if torch.__version__ < _OLDEST_TORCH:
        refuse(f"its PyTorch is {torch.__version__}, and a dry run needs {_OLDEST_TORCH} or later")
    # The compiler's modules take stock of the hardware as they load, so they go before the stubs.
    __import__("torch._dynamo")
    from . import checkpoints, cuda_api, libraries, loaders
    from .cuda_choices import CudaChoices
    from .ledger import Ledger
    from .operators import Operators
    from .placement import Placement
    from .progress import Progress
    from .values import Values

    ledger, contents, choices = Ledger(), Values(), CudaChoices()
    progress = Progress(ledger, contents)
    operators = Operators(ledger, contents, progress)
    placement = Placement(operators)

    cuda_api.install(ledger)
    choices.install()
    progress.install()
    loaders.install(progress)
    checkpoints.install(ledger, placement)
    libraries.install(progress, placement)

    def enter_thread() -> None:
        choices.enter_thread()
        operators.__enter__()
        placement.__enter__()

    @around(threading.Thread, "_bootstrap_inner")
    def _(run: Any, thread: threading.Thread) -> None:
        enter_thread()
        try:
            run(thread)
        finally:
            placement.__exit__(None, None, None)
            operators.__exit__(None, None, None)

    @around(torch.autograd, "_engine_run_backward")
    def _(run: Any, *args: Any, **kwargs: Any) -> Any:
        # backward() is itself a call that the mode handles, but hooks and recomputation need it.
        with placement:
            gradients = run(*args, **kwargs)
        progress.backward_ended()
        return gradients

    @around(os, "_exit")
    def _(leave: Any, status: int) -> None:
        progress.program_ended()
        leave(status)

    atexit.register(progress.program_ended)
    enter_thread()
