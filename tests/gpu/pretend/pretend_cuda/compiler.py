"""`torch.compile`: all of it up to Inductor's partitioned graphs, which then run eagerly.

`aot_eager` would not do: it takes another path for random numbers under recomputation.
`inductor.py` also builds the graphs' real kernels, and `interpreter.py` runs those instead.
"""

import functools
import os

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

    # Inductor would time each product on the device, to decide whether to pad it.
    unpadded = torch._inductor.config.patch(shape_padding=False)
    with torch._functorch.config.patch(enable_autograd_cache=False), unpadded:
        return compile_fx(graph, inputs, inner_compile=inner_compile)


def install():
    torch.compile = functools.partial(torch.compile, backend=without_triton)
