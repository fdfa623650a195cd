"""`torch.cuda`: devices, generators, streams, and waiting for the device."""

import contextlib
import os
import socket
import types
import warnings

import torch

from pretend_cuda import visible_gpus

GPUS = visible_gpus()
# What PyPI's build has, and needs.
CUDA, LEAST_DRIVER = os.environ.get("PRETEND_CUDA", "13.0"), 580
ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
DRIVER_FITS = int(os.environ.get("PRETEND_DRIVER", "580").split(".")[0]) >= LEAST_DRIVER

copies_in_flight = []  # (target, values) of copies to the host that nobody has waited for
listeners = []  # each is told of all that the device is asked to do
_warns_of_waits = False


def report(kind, name="", read=(), written=()):
    for listener in listeners:
        listener(kind, name, read, written)


def wait():
    """The host waits for the device. `set_sync_debug_mode` reports it, as on a real GPU."""
    report("wait")
    if _warns_of_waits:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
    while copies_in_flight:
        target, values = copies_in_flight.pop(0)
        target.detach().copy_(values)


def set_sync_debug_mode(mode):
    global _warns_of_waits
    _warns_of_waits = mode not in (0, "default")


def current_device():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return torch.ops.pretend.current_device()


def index_of(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return current_device() if index is None else index


def exchange_device(index):
    if index < 0:
        return -1
    old = current_device()
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        torch.ops.pretend.set_device(index)
    return old


def is_available():
    if error := os.environ.get("PRETEND_CUDA_ERROR"):
        warnings.warn(error, stacklevel=2)
    return DRIVER_FITS and not error


def initialise():
    if not DRIVER_FITS:
        raise RuntimeError("The NVIDIA driver on your system is too old")
    torch.cuda._initialized = True


def set_device(device):
    initialise()
    exchange_device(index_of(device))


def get_device_properties(device=None):
    major, minor = map(int, os.environ.get("PRETEND_CAPABILITY", "9.0").split("."))
    node = os.environ.get("SLURMD_NODENAME", socket.gethostname())
    return types.SimpleNamespace(
        name="NVIDIA H100 80GB HBM3",
        uuid=f"{node}-{GPUS[index_of(device)]}",
        major=major,
        minor=minor,
        total_memory=79 * 2**30,
        multi_processor_count=132,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )


class Event(torch.Event):  # C++ reads these objects' fields, so they must be its own types
    def __new__(cls, *args, **kwargs):
        return super().__new__(cls, "cuda")

    def synchronize(self):
        wait()


class Stream(torch.Stream):
    def __new__(cls, device=None, *args, **kwargs):
        return super().__new__(cls, torch.device("cuda", index_of(device)))

    def synchronize(self):
        wait()


def install():
    torch.cuda._lazy_init = lambda: None
    generators = tuple(torch.Generator(f"cuda:{index}") for index in range(len(GPUS)))
    for generator in generators:
        generator.seed()
    shared = {
        "_lazy_init": initialise,
        "current_device": current_device,
        "device_count": lambda: len(GPUS),  # also under a driver that is too old
    }
    vars(torch.cuda.random).update(shared)
    vars(torch.cuda).update(
        shared,
        default_generators=generators,
        is_available=is_available,
        set_device=set_device,
        _exchange_device=exchange_device,
        _maybe_exchange_device=lambda index: exchange_device(index),  # Dynamo wants two functions
        get_device_properties=get_device_properties,
        get_arch_list=lambda: ARCHITECTURES,
        is_bf16_supported=lambda including_emulation=True: get_device_properties().major >= 8,
        is_current_stream_capturing=lambda: False,
        max_memory_allocated=lambda device=None: 0,
        empty_cache=lambda: None,
        synchronize=lambda device=None: wait(),
        set_sync_debug_mode=set_sync_debug_mode,
        Event=Event,
        Stream=Stream,
        current_stream=Stream,
        stream=lambda stream: contextlib.nullcontext(),
    )
    torch.version.cuda = CUDA
