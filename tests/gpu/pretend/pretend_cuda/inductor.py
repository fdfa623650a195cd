"""The real Inductor, Triton and ptxas, building kernels for a GPU that is not there.

Nothing is loaded onto a device. Each kernel's source and needs go to the folder PRETEND_KERNELS.
"""

import copy
import functools
import json
import os
import re
from pathlib import Path

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from pretend_cuda import runtime

# PTX's read-modify-write instructions. `redux`, which reduces inside a warp, is not one.
ATOMIC = re.compile(r"\s(atom|red)\.")


def compile_graph(graph, inputs, **options):
    """Inductor's code for a graph. It works on a copy, since its passes rewrite the graph."""
    _install()
    # One thread, because worker processes would lack these patches. Caches would skip the record.
    settings = {"compile_threads": 1, "fx_graph_cache": False, "use_static_cuda_launcher": False}
    with torch._inductor.config.patch(settings):
        compiled = compile_fx.compile_fx_inner(copy.deepcopy(graph), inputs, **options)
    if folder := os.environ.get("PRETEND_KERNELS"):
        direction = "backward" if options.get("is_backward") else "forward"
        Path(folder, f"{compiled.cache_key}.{direction}.py").write_text(compiled.source_code)
    return compiled


def _record(kernel):
    """In the place of loading a kernel, which is where a real driver refuses one too large."""
    built = [result.kernel for result in kernel.compile_results]
    assert all(each.asm["cubin"] for each in built)
    record = {
        "name": kernel.inductor_meta["kernel_name"],
        "kind": kernel.heuristic_type.name.lower(),
        "architecture": built[0].metadata.target.arch,
        "shared_bytes": min(each.metadata.shared for each in built),
        "shared_limit": runtime.get_device_properties().shared_memory_per_block_optin,
        "has_atomics": any(ATOMIC.search(each.asm["ptx"]) for each in built),
        "candidates": len(built),  # which a GPU would time, to keep the fastest
    }
    with Path(os.environ["PRETEND_KERNELS"], "kernels.jsonl").open("a") as file:
        print(json.dumps(record), file=file)


@functools.cache
def _install():
    if folder := os.environ.get("PRETEND_KERNELS"):
        Path(folder).mkdir(parents=True, exist_ok=True)
    # Dynamo copied these from `torch.cuda`, perhaps before the pretend device replaced them.
    for name in ("get_device_properties", "current_device", "device_count"):
        setattr(CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    triton_helpers.set_driver_to_gpu = lambda: None
    CachingAutotuner._make_launchers = _record
    CachingAutotuner._dynamic_scale_rblock = lambda kernel: None  # it reads a loaded kernel
