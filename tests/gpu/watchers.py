"""Callbacks that record what a run asks of its GPU, real or pretend."""

import json
import os
import traceback
import warnings
import weakref
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
from lightning.pytorch import Callback
from torch import profiler
from torch.optim.optimizer import register_optimizer_step_post_hook

import baton

PRODUCTS = ("aten::mm", "aten::bmm", "aten::addmm", "aten::addmm_", "aten::baddbmm")
_modules = weakref.WeakSet()


def record(trainer, name, value):
    path = Path(trainer.default_root_dir, f"{name}_{trainer.global_rank}.json")
    path.write_text(json.dumps(value))


def recorded(run, name):
    """Each rank's value."""
    return [json.loads(path.read_text()) for path in sorted(Path(run).glob(f"{name}_*.json"))]


class Meter:
    """Who waits for the device, and the dtypes of the matrix products."""

    def start(self):
        self.waits, self.has_updated = [], False
        self.profile = profiler.profile(
            activities=[profiler.ProfilerActivity.CPU], record_shapes=True
        )
        self.profile.start()
        self.caught = warnings.catch_warnings(action="always")
        self.caught.__enter__()
        warnings.showwarning = self._note_wait
        torch.cuda.set_sync_debug_mode("warn")
        self.patches = ExitStack()
        self.patches.enter_context(register_optimizer_step_post_hook(self._note_update))
        synchronize = torch.cuda.Event.synchronize

        def noted(event):  # the debug mode passes over a wait for an event
            self._note_wait("called a synchronizing method")
            synchronize(event)

        self.patches.enter_context(mock.patch.object(torch.cuda.Event, "synchronize", noted))

    def stop(self):
        torch.cuda.set_sync_debug_mode("default")
        self.caught.__exit__()
        self.patches.close()
        self.profile.stop()
        self.profile.export_chrome_trace(str(trace := Path(f"trace_{os.getpid()}.json")))
        events = json.loads(trace.read_text())["traceEvents"]
        dtypes = {event["args"]["Input type"][1] for event in events if event["name"] in PRODUCTS}
        return {"waits": self.waits, "products": sorted(dtypes)}

    def _note_wait(self, message, *args):
        if "called a synchronizing" in str(message):
            package = Path(baton.__file__).parent
            ours = [f for f in traceback.extract_stack() if package in Path(f.filename).parents]
            who = ours[-1].name if ours else "elsewhere"
            self.waits.append(f"{who}, after the update" if self.has_updated else who)

    def _note_update(self, *args):
        self.has_updated = True


class Budget(Callback):
    """Meters all that happens from the start of `step` to the start of the next."""

    cache_attributes = ("meter",)

    def __init__(self, step):
        self.step, self.meter = step, Meter()

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step + 1 == self.step:
            self.meter.start()
        elif trainer.global_step == self.step:
            record(trainer, "budget", self.meter.stop())


class Graphs(Callback):
    """How many graphs had been compiled after each step."""

    cache_attributes = ("counts",)

    def __init__(self):
        self.counts = []

    def on_train_batch_end(self, trainer, *args):
        self.counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
        record(trainer, "graphs", self.counts)


class KeepsTensors(Callback):
    """Makes a tensor on the device and one on the host in training, and later needs each there."""

    def on_train_batch_end(self, trainer, module, *args):
        weight = next(module.parameters()).detach()
        self.mean = (getattr(self, "mean", weight) + weight) / 2
        self.count = getattr(self, "count", torch.zeros(2)) + torch.ones(2)
        weight.lerp_(self.mean, 1 / self.count.numpy().sum())


class Surroundings(Callback):
    """What is where, and how NCCL is set up, once `fit` has torn down."""

    def on_train_start(self, trainer, module):
        _modules.add(module)
        self.modules_alive = len(_modules)

    def on_after_backward(self, *args):
        from torch._inductor.runtime.autotune_cache import AutotuneCache, inductor_meta_from_config

        # What Inductor pickles with each Triton kernel, and later writes through.
        tuning = AutotuneCache.create(inductor_meta_from_config(), "/gone/kernel.py", "")
        self.kernels_name_their_folder = bool(tuning)

    def teardown(self, trainer, module, stage):
        tensors = [*module.parameters()]
        tensors += [t for state in trainer.optimizers[0].state.values() for t in state.values()]
        mesh = getattr(tensors[0], "device_mesh", None)
        groups = [torch.distributed.group.WORLD] if trainer.world_size > 1 else []
        groups += mesh.get_all_groups() if mesh else []
        timeouts = {group._get_backend(module.device).options._timeout for group in groups}
        found = {
            "devices": sorted({str(tensor.device) for tensor in tensors}),
            "mesh": list(mesh.shape) if mesh else None,
            "modules_alive": self.modules_alive,
            "kernels_name_their_folder": self.kernels_name_their_folder,
            "timeout_minutes": [timeout.total_seconds() / 60 for timeout in timeouts],
        }
        nccl = {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}
        record(trainer, "surroundings", found | nccl)


BUDGET = f"+callbacks.budget={{_target_:{__name__}.Budget,step:3}}"
GRAPHS = f"+callbacks.graphs._target_={__name__}.Graphs"
SURROUNDINGS = f"+callbacks.surroundings._target_={__name__}.Surroundings"
