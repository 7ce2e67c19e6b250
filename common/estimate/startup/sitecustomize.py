"""Python imports this as it starts. It arms the probe for the moment that PyTorch is imported."""

import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path

_PACKAGE = "_gputrim_probe"


def _arm() -> None:
    here = Path(__file__).parent
    package = importlib.machinery.ModuleSpec(_PACKAGE, None, is_package=True)
    package.submodule_search_locations = [str(here.parent / "probe")]
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(package)
    after_import = importlib.import_module(f"{_PACKAGE}.hooks").after_import
    after_import("torch", lambda _: importlib.import_module(f"{_PACKAGE}.launch").launch())
    # The isolation allows no unix sockets, but has a loopback of its own.
    for name in ("multiprocessing.connection", "multiprocess.connection"):
        after_import(name, lambda module: setattr(module, "default_family", "AF_INET"))

    # This file hides the site's own, which the program may rely on.
    elsewhere = [entry for entry in sys.path if Path(entry) != here]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if hidden and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))


if __name__ == "sitecustomize":
    _arm()
