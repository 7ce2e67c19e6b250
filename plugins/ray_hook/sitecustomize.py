"""Switches gputrim's hook on in every Python process that imports Ray.

Python loads this at start when its folder is on PYTHONPATH. It does nothing in an interpreter
that lacks gputrim, such as a job's own conda environment, and it may run on any Python 3.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

_HOOK_MODULE = "gputrim.ray_integration.hook"
_HOOKS = {"ray": "install", "ray.tune.experiment.trial": "install_for_tune"}


class _AfterImport:
    def find_spec(self, name, path=None, target=None):
        if name == "ray" and "gputrim.ray_integration" in sys.modules:
            return None  # gputrim's own programs need no hook, and its API installs it itself
        function = _HOOKS.pop(name, None)
        if function is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _HOOKS[name] = function  # a look, as by find_spec, may come before the import
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return spec
        load = spec.loader.exec_module

        def load_and_hook(module):
            load(module)
            _call(function)

        spec.loader.exec_module = load_and_hook
        return spec


def _call(function):
    try:
        if importlib.util.find_spec("gputrim"):
            getattr(importlib.import_module(_HOOK_MODULE), function)()
    except Exception as error:
        sys.stderr.write("gputrim: requests pass unchanged: " + repr(error) + "\n")


def _run_the_one_that_this_hides():
    here = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120 (pathlib is slow)
    others = [folder for folder in sys.path if os.path.abspath(folder) != here]  # noqa: PTH100
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _AfterImport())
_run_the_one_that_this_hides()
