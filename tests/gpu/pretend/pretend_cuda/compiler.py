"""`torch.compile`: all of it up to Inductor's partitioned graphs, which then run eagerly.

`aot_eager` would not do: it takes another path for random numbers under recomputation.
"""

import functools

import torch


def without_triton(graph, inputs):
    from torch._functorch.aot_autograd import make_boxed_func
    from torch._inductor.compile_fx import compile_fx

    from pretend_cuda import flex, runtime

    def run_eagerly(graph, inputs, **options):
        flex.lower(graph)

        def launch(*arguments):
            runtime.report("graph begins")
            results = graph.forward(*arguments)
            runtime.report("graph ends")
            return results

        return make_boxed_func(launch)

    with torch._functorch.config.patch(enable_autograd_cache=False):
        return compile_fx(graph, inputs, inner_compile=run_eagerly)


def install():
    torch.compile = functools.partial(torch.compile, backend=without_triton)
