"""`torch.compile`: all of it up to Inductor's partitioned graphs, which then run eagerly.

`aot_eager` would not do: it takes another path for random numbers under recomputation.
`inductor.py` also builds the graphs' real kernels, and `interpreter.py` runs those instead.
"""

import functools
import os
from importlib.util import find_spec

import torch


def without_triton(graph, inputs):
    from torch._functorch.aot_autograd import make_boxed_func
    from torch._inductor.compile_fx import compile_fx

    from pretend_cuda import flex, runtime

    def inner_compile(graph, inputs, **options):
        if os.environ.get("TRITON_INTERPRET") == "1":
            from pretend_cuda import interpreter

            return interpreter.compile_graph(graph, inputs, **options)
        if os.environ.get("PRETEND_KERNELS"):
            from pretend_cuda import inductor

            inductor.compile_graph(graph, inputs, **options)
        flex.lower(graph)

        def launch(*arguments):
            runtime.report("graph begins")
            results = graph.forward(*arguments)
            runtime.report("graph ends")
            return results

        return make_boxed_func(launch)

    # Inductor would time each product to decide on padding it, and its workers would lack the GPU.
    settings = torch._inductor.config.patch(shape_padding=False, compile_threads=1)
    with torch._functorch.config.patch(enable_autograd_cache=False), settings:
        return compile_fx(graph, inputs, inner_compile=inner_compile)


class TritonDriver:
    """All that Triton asks of CUDA before it loads a kernel."""

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        card = torch.cuda.get_device_properties()
        return GPUTarget("cuda", 10 * card.major + card.minor, card.warp_size)

    def get_current_device(self):
        return torch.cuda.current_device()


def install():
    if find_spec("triton"):
        import triton

        triton.runtime.driver.set_active(TritonDriver())
    torch.compile = functools.partial(torch.compile, backend=without_triton)
