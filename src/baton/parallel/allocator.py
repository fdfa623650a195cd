"""Expandable segments, with which torch's allocator loses less of a GPU to fragments."""

import os
import platform
import re
import resource

_USERS_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
# They need CUDA's virtual memory calls, which can fail under WSL, on a Jetson and on a vGPU.
_UNFIT_KERNEL = re.compile("microsoft|tegra", re.IGNORECASE)
_VIRTUAL_GPU = re.compile(r"^GRID |-\d+[ABCQ]$")


def expand_segments(gpu_name: str) -> None:
    """Before the first allocation. Torch may already have read its variables, so none is set."""
    import torch

    # Each segment reserves more addresses than the GPU has memory, which `ulimit -v` counts.
    is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    is_unfit = (
        is_limited or _UNFIT_KERNEL.search(platform.release()) or _VIRTUAL_GPU.search(gpu_name)
    )
    if not (is_unfit or any(name in os.environ for name in _USERS_SETTINGS)):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
