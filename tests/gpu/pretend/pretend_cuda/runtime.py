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
# The shared memory that one block of threads may use, by compute capability. From the table
# "Technical Specifications per Compute Capability" of NVIDIA's CUDA C++ Programming Guide.
SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}

copies_in_flight = []  # (target, values) of copies to the host that nobody has waited for
listeners = []  # each is told of all that the device is asked to do
_warns_of_waits = False


def report(kind, name="", read=(), written=()):
    for listener in listeners:
        listener(kind, name, read, written)


def wait(warns=True):
    """The host waits for the device. `set_sync_debug_mode` reports it, as on a real GPU."""
    report("wait")
    if warns and _warns_of_waits:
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


def driver_fits():
    return int(os.environ.get("PRETEND_DRIVER", "580").split(".")[0]) >= LEAST_DRIVER


def is_available():
    if error := os.environ.get("PRETEND_CUDA_ERROR"):
        warnings.warn(error, stacklevel=2)
    return driver_fits() and not error


def initialise():
    if not driver_fits():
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
        shared_memory_per_block_optin=1024 * SHARED_KIB[10 * major + minor],
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
        L2_cache_size=50 * 2**20,
        gcnArchName="",
    )


class Event(torch.Event):  # C++ reads these objects' fields, so they must be its own types
    def __new__(cls, *args, **kwargs):
        return super().__new__(cls, "cuda")

    def synchronize(self):
        wait(warns=False)  # nor does a real event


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
