"""Telling apart the failures that a retry may cure."""


def is_lost_peer(error: BaseException) -> bool:
    """Whether a collective failed because another rank is gone, which a retry may cure."""
    if is_nccl_error(error):
        return "remote process exited" in str(error)
    from_torch = type(error).__name__.startswith("Dist") or "gloo" in str(error).lower()
    return isinstance(error, RuntimeError) and from_torch


def is_nccl_error(error: BaseException) -> bool:
    return type(error).__name__ == "DistBackendError" and "nccl" in str(error).lower()


def one_line(error: BaseException) -> str:
    """A library's own words, without the C++ stack that torch may add to them."""
    words = " ".join(str(error).partition("Exception raised from")[0].split())
    return words.removesuffix(".") + "."


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory", "Failed to CUDA calloc")
    return isinstance(error, MemoryError) or any(words in str(error) for words in phrases)


def is_hardware_fault(error: BaseException) -> bool:
    """Of a GPU or of its network. A retry may land on another node."""
    of_a_gpu = type(error).__name__ == "AcceleratorError" or is_nccl_error(error)
    return of_a_gpu and not is_out_of_memory(error)
