"""Describing a failure. No message decides whether it is retried: see `requeue.py`."""

import traceback

from baton.cluster.slurm import client as slurm
from baton.errors import BatonError, InputError
from baton.runs.attempts import Failure


def describe(cause: str, message: str, error: BaseException | None, step: int | None) -> Failure:
    # `Ranks.on_each` raises one rank's error on all of them, and notes where it began.
    node = getattr(error, "node", slurm.node_name())
    is_explained = error is None or isinstance(error, BatonError)
    stack = "" if is_explained else "".join(traceback.format_exception(error))
    return Failure(cause, message, step, node, stack, isinstance(error, InputError))


def is_lost_peer(error: BaseException) -> bool:
    """Whether a connection to another rank broke. Then that rank has the real cause."""
    if is_nccl_error(error):
        return "remote process exited" in str(error)
    lost_the_store = type(error).__name__ in ("DistNetworkError", "DistStoreError")
    # gloo raises plain RuntimeErrors, which begin with the source file that threw them.
    return lost_the_store or (isinstance(error, RuntimeError) and "gloo/transport/" in str(error))


def is_nccl_error(error: BaseException) -> bool:
    return type(error).__name__ == "DistBackendError" and "nccl" in str(error).lower()


def one_line(error: BaseException) -> str:
    """A library's own words, without the C++ stack that torch may add to them."""
    words = " ".join(str(error).partition("Exception raised from")[0].split())
    return words.removesuffix(".") + "."


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory", "Failed to CUDA calloc")
    return isinstance(error, MemoryError) or any(words in str(error) for words in phrases)
