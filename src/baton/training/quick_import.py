"""Importing Lightning without all of torchmetrics, which every requeue would wait for.

Lightning takes two classes from it. Its `__init__` also imports every metric, and for those
`transformers` and SciPy: thousands of files, often on a network filesystem. The two classes
import matplotlib, for a method that Lightning never calls.
"""

import logging
import sys
from collections.abc import Callable
from importlib import import_module, util
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_NEEDED = {"__version__": "__about__", "Metric": "metric", "MetricCollection": "collections"}
_PLOTS = "torchmetrics.utilities.plot"


def defer_torchmetrics() -> None:
    """The rest is imported when something that Lightning does not need is first asked for."""
    if "torchmetrics" in sys.modules:
        return
    package, load = _deferred(util.find_spec("torchmetrics"))

    def find(name: str) -> Any:
        if name not in _NEEDED:
            return load(name)
        if "torchmetrics.utilities" not in sys.modules:  # where its cycle of imports must begin
            _defer_plots(f"{package['__path__'][0]}/utilities")
            vars(import_module("torchmetrics.utilities"))["plot"] = sys.modules[_PLOTS]
        return getattr(import_module(f"torchmetrics.{_NEEDED[name]}"), name)

    package.update(__getattr__=find, _logger=logging.getLogger("torchmetrics"))


def _defer_plots(folder: str) -> None:
    """Of that module, the two classes take only two annotations and one function."""
    plots, load = _deferred(PathFinder.find_spec(_PLOTS, [folder]))

    def plot(*args: Any, **kwargs: Any) -> Any:
        return load("plot_single_or_multi_val")(*args, **kwargs)

    annotations = dict.fromkeys(("_AX_TYPE", "_PLOT_OUT_TYPE"), object)
    plots.update(annotations, __getattr__=load, plot_single_or_multi_val=plot)


def _deferred(spec: ModuleSpec | None) -> tuple[dict[str, Any], Callable[[str], Any]]:
    """The names of a module whose code has not run, and a function that runs it to get one."""
    assert spec and spec.loader
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    run_code = spec.loader.exec_module

    def load(name: str) -> Any:
        if name.startswith("__") and name != "__all__":  # as `inspect` asks of every module
            raise AttributeError(name)
        if vars(module).pop("__getattr__", None):
            run_code(module)
        return getattr(module, name)

    return vars(module), load
