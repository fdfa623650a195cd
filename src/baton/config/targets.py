"""The classes that a config names with `_target_`: finding, checking and building them."""

import difflib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from baton import redaction
from baton.config.parse import literal, own_nodes
from baton.config.schema import Config
from baton.errors import InputError

Node = dict[str, Any]

NOT_ARGUMENTS = ("changes_result", "_target_", "_partial_", "_convert_", "_recursive_", "_args_")


def target_modules(config: Config) -> dict[str, str]:
    """Return each top-level module, with a key that needs it. Nothing is imported."""
    search_working_directory()
    modules = {}
    for name, node in own_nodes(config).items():
        for key, target in targets_in(node, name):
            modules[target.split(".")[0]] = key
            if target == "baton.training.loggers.Wandb":
                modules["wandb"] = key
    return modules


def search_working_directory() -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def missing_modules(config: Config) -> dict[str, str]:
    return {name: key for name, key in target_modules(config).items() if not _can_import(name)}


def _can_import(name: str) -> bool:
    try:
        return bool(find_spec(name))
    except ValueError:  # an empty name, or a script's `__main__`, which a job could not import
        return False


def check_modules(config: Config) -> None:
    for name, key in missing_modules(config).items():
        raise InputError(
            f"{key} needs the module `{name}`, which is neither installed nor in the "
            "working directory. Check its `_target_`, or install it with pip."
        )


def targets_in(node: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, dict):
        if "_target_" in node:
            yield key, str(node["_target_"])
        for name, child in node.items():
            yield from targets_in(child, f"{key}.{name}")
    elif isinstance(node, list):
        for index, child in enumerate(node):
            yield from targets_in(child, f"{key}.{index}")


def locate(key: str, node: Node) -> Callable[..., Any]:
    from hydra._internal.utils import _locate

    search_working_directory()
    try:
        target: Callable[..., Any] = _locate(str(node["_target_"]))
    except (ImportError, ValueError) as error:
        raise InputError(f"{key} could not be built. {_why(error, node)}") from None
    if not callable(target):
        raise InputError(f"{key}: {node['_target_']} is neither a class nor a function.")
    return target


def parameters_of(target: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """Return the parameters that a target names, and whether it takes others too.

    A class's include those that it hands on to its base class in `**kwargs`.
    """
    named: dict[str, inspect.Parameter] = {}
    bases = getattr(target, "__mro__", ())[1:-1]
    for owner in (target, *(base for base in bases if "__init__" in vars(base))):
        try:
            parameters = inspect.signature(owner).parameters.values()
        except ValueError:  # written in C
            break
        for each in parameters:
            if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
                named.setdefault(each.name, each)
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            return named, owner is not target
    return named, True


def check_arguments(key: str, node: Node, offered: tuple[str, ...] = ()) -> None:
    """Refuse an unknown or a missing argument. `offered` are those that Baton would supply."""
    target = locate(key, node)
    named, takes_more = parameters_of(target)
    for name in node:
        if not (takes_more or name in named or name in NOT_ARGUMENTS):
            guess = difflib.get_close_matches(name, named, n=1)
            hint = f"Did you mean {key}.{guess[0]}?" if guess else f"It takes: {', '.join(named)}."
            raise InputError(f"{key}.{name} is not an argument of {node['_target_']}. {hint}")
    if takes_more or "_args_" in node:
        return
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in (*node, *offered):
            raise InputError(f"{node['_target_']} needs its argument {key}.{name}.")


def build(key: str, node: Node, kind: type = object, /, **offered: Any) -> Any:
    """Call the node's target with its other keys, and with those of `offered` that it names."""
    check_arguments(key, node, tuple(offered))
    named = parameters_of(locate(key, node))[0]
    supplied = {name: value for name, value in offered.items() if name in named.keys() - node}
    # Nodes in a list get the same offer: each scheduler inside a SequentialLR needs the optimizer.
    for name, items in node.items():
        if offered and isinstance(items, list) and items and all(map(_is_node, items)):
            supplied[name] = [build(f"{key}.{name}", item, **offered) for item in items]
    _check_kind(key, node, kind)
    factory = bind(key, {name: item for name, item in node.items() if name not in supplied})
    try:
        built = factory(**supplied)
    except Exception as error:
        if isinstance(error, InputError | MemoryError) or "memory" in str(error):
            raise
        raise InputError(f"{key} could not be built. {_why(error, node)}") from error
    if not isinstance(built, kind):
        raise InputError(f"{key}: {node['_target_']} is not a {kind.__name__}.")
    return built


def _check_kind(key: str, node: Node, kind: type) -> None:
    """Refuse a target that cannot give a `kind`, before calling it can do any harm."""
    target = locate(key, node)
    if isinstance(target, type):
        is_possible = issubclass(target, kind)
    else:  # a function may build anything, but none of Python's own builds a part of a run
        is_possible = not _is_pythons_own(target)
    if not is_possible or (kind is object and _is_pythons_own(target)):
        wanted = "class for this key" if kind is object else kind.__name__
        raise InputError(f"{key}: {node['_target_']} is not a {wanted}.")


def _is_pythons_own(target: Callable[..., Any]) -> bool:
    module = str(getattr(target, "__module__", None) or "builtins").partition(".")[0]
    return module in sys.stdlib_module_names - {"datetime", "functools"}


def bind(key: str, node: Node) -> partial[Any]:
    """Return the target with the node's arguments bound to it, and not yet called."""
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    node = {name: redaction.reveal(item, f"{key}.{name}") for name, item in node.items()}
    arguments = {name: item for name, item in node.items() if name != "changes_result"}
    # Hydra resolves twice, so a `${` in a folder's name would not stay text.
    texts = {k: arguments.pop(k) for k, v in node.items() if isinstance(v, str) and "${" in v}
    try:
        bound: partial[Any] = instantiate(literal(arguments), _partial_=True, _convert_="all")
    except InstantiationException as error:
        raise InputError(f"{key} could not be built. {_why(error, node)}") from None
    return partial(bound, **texts)


def _is_node(item: Any) -> bool:
    return isinstance(item, dict) and "_target_" in item


def _why(error: BaseException, node: Node) -> str:
    """Return the first cause of an error in one line, with its place in the user's code."""
    while error.__cause__:
        error = error.__cause__
    target = str(node["_target_"])
    if isinstance(error, ModuleNotFoundError) and error.name == target:  # Hydra's last guess
        return "{0} has no {2}.".format(*target.rpartition("."))
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if Path(f.filename).is_relative_to(Path.cwd())]
    own = [f for f in own if "-packages/" not in f.filename and "/baton/" not in f.filename]
    where = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}".splitlines()[0] + where
