"""Importing Lightning without all of torchmetrics, which every requeue would wait for.

Lightning takes two classes from torchmetrics. But that package's `__init__` also imports every
metric, and with them `transformers` and SciPy: thousands of files, often on a network filesystem.
The two classes also import matplotlib, for a method that Lightning never calls.

So both modules are put into `sys.modules` without running their code. A module-level `__getattr__`
serves the few names that Lightning needs, and runs the real code when any other is asked for.
"""

import logging
import sys
from collections.abc import Callable
from importlib import import_module, util
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

# The names that Lightning imports from torchmetrics, and the submodule that defines each.
_NEEDED = {"__version__": "__about__", "Metric": "metric", "MetricCollection": "collections"}
_PLOTS = "torchmetrics.utilities.plot"


def defer_torchmetrics() -> None:
    """Put off most of torchmetrics' imports until they are needed. Call it before Lightning's."""
    if "torchmetrics" in sys.modules:
        return
    namespace, load = _register_without_running(util.find_spec("torchmetrics"))

    def find(name: str) -> Any:
        if name not in _NEEDED:
            return load(name)
        if "torchmetrics.utilities" not in sys.modules:  # its cycle of imports must begin there
            _defer_plots(f"{namespace['__path__'][0]}/utilities")
            vars(import_module("torchmetrics.utilities"))["plot"] = sys.modules[_PLOTS]
        return getattr(import_module(f"torchmetrics.{_NEEDED[name]}"), name)

    namespace.update(__getattr__=find, _logger=logging.getLogger("torchmetrics"))


def _defer_plots(folder: str) -> None:
    """Of the plotting module, the two classes import only two annotations and one function."""
    namespace, load = _register_without_running(PathFinder.find_spec(_PLOTS, [folder]))

    def plot(*args: Any, **kwargs: Any) -> Any:
        return load("plot_single_or_multi_val")(*args, **kwargs)

    namespace.update(
        __getattr__=load, _AX_TYPE=object, _PLOT_OUT_TYPE=object, plot_single_or_multi_val=plot
    )


def _register_without_running(
    spec: ModuleSpec | None,
) -> tuple[dict[str, Any], Callable[[str], Any]]:
    """Return the empty module's namespace, and a function that runs its code to get a name."""
    assert spec and spec.loader
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    run_code = spec.loader.exec_module

    def load(name: str) -> Any:
        if name.startswith("__") and name != "__all__":  # `inspect` asks every module for such
            raise AttributeError(name)
        is_first_call = vars(module).pop("__getattr__", None) is not None
        if is_first_call:
            run_code(module)
        return getattr(module, name)

    return vars(module), load
