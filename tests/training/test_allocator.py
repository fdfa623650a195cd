import resource

import pytest
import torch

from baton.parallel.devices import expand_segments

USUAL = {"gpu": "NVIDIA A100-SXM4-80GB", "kernel": "6.8.0-generic", "limit": resource.RLIM_INFINITY}


@pytest.mark.parametrize(
    "unusual",
    [
        {},
        {"variable": "PYTORCH_ALLOC_CONF"},
        {"variable": "PYTORCH_CUDA_ALLOC_CONF"},
        {"gpu": "NVIDIA A10-24Q"},
        {"kernel": "5.15.90.1-microsoft-standard-WSL2"},
        {"limit": 2**37},
    ],
)
def test_segments_expand_unless_the_user_or_the_machine_objects(monkeypatch, unusual):
    machine = USUAL | unusual
    monkeypatch.setattr("os.environ", {machine.get("variable", "OTHER"): "max_split_size_mb:64"})
    monkeypatch.setattr("platform.release", lambda: machine["kernel"])
    monkeypatch.setattr("resource.getrlimit", lambda _: (machine["limit"],) * 2)
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    expand_segments(machine["gpu"])
    assert torch._C._accelerator_getAllocatorSettings() == f"expandable_segments:{not unusual}"
