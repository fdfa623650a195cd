"""Inductor's own code for each graph, with its Triton kernels run by Triton's interpreter.

That checks the kernels' values at a tiny size. The interpreter computes in NumPy, one block of
threads after another, so it shows nothing of ptxas's code or of a GPU's order of addition.
"""

import functools

import numpy as np
import torch
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.runtime import interpreter

from pretend_cuda import inductor
from pretend_cuda.kernels import CPU, relabel

# CUDA's math library, which the interpreter lacks.
LIBDEVICE = {
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def compile_graph(graph, inputs, **options):
    _install()
    return inductor.compile_graph(graph, inputs, **options)


def _from_numpy(function):
    def call(x):
        values = function(x.handle.data).astype(x.handle.data.dtype)
        return tl.tensor(interpreter.TensorHandle(values, x.handle.dtype), x.type)

    return call


def _reduce_by_halves(self, inputs):
    """The interpreter's own way calls the combining function for each number, and takes minutes."""
    inputs, axis = self.unravel(inputs, self.axis)
    dtypes, arrays = [x.dtype for x in inputs], [x.handle.data for x in inputs]
    while arrays[0].shape[axis] > 1:  # Triton's sizes are powers of 2
        first, second = zip(*(np.split(array, 2, axis) for array in arrays), strict=True)
        combined = self.combine_fn.fn(*map(self.to_tensor, first + second, dtypes * 2))
        arrays = [x.handle.data for x in (combined if isinstance(combined, tuple) else [combined])]
    arrays = arrays if self.keep_dims else [array.squeeze(axis) for array in arrays]
    return list(map(self.to_tensor, arrays, dtypes))


def _patch_for_good(function, patch=interpreter._patch_lang, done=set()):  # noqa: B006
    """The interpreter would patch the language anew at each call of a helper, which is slow."""
    modules = frozenset(v for v in function.__globals__.values() if v is tl or v is tl.core)
    if modules not in done:
        done.add(modules)
        patch(function)
    return interpreter._LangPatchScope()  # with nothing to restore


def _run(kernel, *arguments, stream):
    on_host = [relabel(x, CPU) if isinstance(x, torch.Tensor) else x for x in arguments]
    config = kernel.configs[0]
    on_host, grid = kernel._interpret_args_grid(on_host, config)
    with np.errstate(all="ignore"):  # masked lanes may hold anything
        kernel.fn[grid](*on_host, **config.kwargs)


def _empty_strided(size, stride, dtype):
    return torch.empty_strided(size, stride, dtype=dtype, device="cuda")


@functools.cache
def _install():
    CachingAutotuner.precompile = lambda *arguments, **options: None
    CachingAutotuner.run = _run
    interpreter._patch_lang = _patch_for_good
    interpreter.ReduceOps.generic_reduce = _reduce_by_halves
    torch._C._dynamo.guards._empty_strided_cuda = _empty_strided
    for name, function in LIBDEVICE.items():
        setattr(triton_helpers.libdevice, name, _from_numpy(function))
