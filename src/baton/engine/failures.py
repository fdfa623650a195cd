"""Describing a failure for the run's history and for the user.

Whether a job is requeued never depends on these messages: see `cluster/slurm/requeue.py`.
"""

import traceback

from baton.cluster.slurm import client as slurm
from baton.errors import BatonError, InputError
from baton.runs.attempts import Failure


def describe(cause: str, message: str, error: BaseException | None, step: int | None) -> Failure:
    """Return the record of a failure. Only an unexpected error gets its traceback recorded."""
    # `Ranks.on_each` raises one rank's error on all ranks, and notes on which node it began.
    node = getattr(error, "node", slurm.node_name())
    stack = ""
    if error is not None and not isinstance(error, BatonError):
        stack = "".join(traceback.format_exception(error))
    return Failure(cause, message, step, node, stack, isinstance(error, InputError))


def is_lost_peer(error: BaseException) -> bool:
    """Return whether a connection to another rank broke. If so, that rank has the real cause."""
    if is_nccl_error(error):
        return "remote process exited" in str(error)
    lost_the_store = type(error).__name__ in ("DistNetworkError", "DistStoreError")
    # gloo raises plain RuntimeErrors, which begin with the source file that threw them.
    return lost_the_store or (isinstance(error, RuntimeError) and "gloo/transport/" in str(error))


def is_nccl_error(error: BaseException) -> bool:
    return type(error).__name__ == "DistBackendError" and "nccl" in str(error).lower()


def one_line(error: BaseException) -> str:
    """Return a library's own words, without the C++ stack that torch may add to them."""
    words = " ".join(str(error).partition("Exception raised from")[0].split())
    return words.removesuffix(".") + "."


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory", "Failed to CUDA calloc")
    return isinstance(error, MemoryError) or any(words in str(error) for words in phrases)
