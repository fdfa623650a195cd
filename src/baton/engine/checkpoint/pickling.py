"""`torch.save` and `torch.load` for a checkpoint's Python values, with no open unpickling."""

import argparse
import datetime
import io
import pathlib
import pickle
from collections import defaultdict, deque
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import AttributeDict
from torch.serialization import get_safe_globals, get_unsafe_globals_in_checkpoint, safe_globals

from baton.errors import InputError

HOW_TO_ALLOW = (
    "Keep to tensors, arrays, numbers, text, lists and dicts, or allow the class with "
    "torch.serialization.add_safe_globals where your module is imported."
)
# Plain data, beside what `weights_only` takes by itself.
_ALLOWED: list[Any] = [
    *(dict, list, int, float, range, slice, frozenset, defaultdict, deque),
    *(pathlib.PosixPath, argparse.Namespace, AttributeDict, datetime.timedelta, datetime.datetime),
    *(np.ndarray, np.dtype, np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]),
    *(getattr(np.dtypes, name) for name in np.dtypes.__all__),
]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """`weights_only` fills no container but a list or a dict, so these are built whole."""
        if type(value) is deque:
            return deque, (list(value), value.maxlen)
        if type(value) is defaultdict:
            return defaultdict, (value.default_factory, dict(value))
        if type(value) is AttributeDict:
            return AttributeDict, (dict(value),)
        return NotImplemented


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    module = SimpleNamespace(Pickler=_Pickler, __name__="pickle")
    torch.save(value, buffer, pickle_module=module)
    return buffer.getvalue()


def refused_classes(data: bytes) -> list[str]:
    """What `load` would refuse in `data`."""
    with _allowing():
        return sorted(get_unsafe_globals_in_checkpoint(io.BytesIO(data)))


def load(path: pathlib.Path) -> Any:
    try:
        with _allowing():
            return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = str(error).partition("GLOBAL ")[2].partition(" ")[0] or "an object"
        raise InputError(f"Refused to load {path}, which holds {named}. {HOW_TO_ALLOW}") from None


def _allowing() -> safe_globals:
    """On leaving, torch forgets what it was given, so it is not given what the user allowed."""
    return safe_globals([entry for entry in _ALLOWED if entry not in get_safe_globals()])
