"""Importing Lightning without all of torchmetrics, which every requeue would wait for.

Lightning takes two classes from it. Its `__init__` also imports every metric, and for those
`transformers` and SciPy: thousands of files, often on a network filesystem.
"""

import logging
import sys
from importlib import import_module, util
from typing import Any

_NEEDED = {"__version__": "__about__", "Metric": "metric", "MetricCollection": "collections"}


def defer_torchmetrics() -> None:
    """Its `__init__` then runs when something that Lightning does not need is first asked for."""
    spec = None if "torchmetrics" in sys.modules else util.find_spec("torchmetrics")
    if not (spec and (loader := spec.loader)):
        return
    package = sys.modules["torchmetrics"] = util.module_from_spec(spec)

    def find(name: str) -> Any:
        if name in _NEEDED:
            import_module("torchmetrics.utilities")  # its cycle of imports must be entered here
            return getattr(import_module(f"torchmetrics.{_NEEDED[name]}"), name)
        if name.startswith("__") and name != "__all__":  # as `inspect` asks of every module
            raise AttributeError(name)
        del vars(package)["__getattr__"]
        loader.exec_module(package)
        return getattr(package, name)

    vars(package).update(__getattr__=find, _logger=logging.getLogger("torchmetrics"))
