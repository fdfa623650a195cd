"""Peak rates and memory of the GPUs that Baton knows. Any other gets no MFU.

The rates are dense bf16: half of what NVIDIA quotes "with sparsity". They are NVIDIA's datasheet
figures as tabulated in `lightning.fabric.utilities.throughput` (A100, H100, L4), at
github.com/astroC86/gpu-datasheet (A40, H200) and github.com/winston-zhang-orz/gpu-specs (L40S),
and in `nanochat/common.py` of github.com/karpathy/nanochat (H100 NVL, H200 NVL, B200). A GH200
has the rate of its H100 chip: 132 multiprocessors at 1,980 MHz (github.com/mredenti/PowerCapping).
"""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    pattern: str  # the whole of the name that CUDA reports
    flops: float
    memory: int


GPUS = {
    "a40": Gpu("NVIDIA A40", 149.7e12, 45 * 2**30),
    "a100-40gb": Gpu("NVIDIA A100-(SXM4|PCIE)-40GB", 312e12, 39 * 2**30),
    "a100": Gpu("NVIDIA A100(-SXM4-80GB| 80GB PCIe)", 312e12, 79 * 2**30),
    "l4": Gpu("NVIDIA L4", 121e12, 22 * 2**30),
    "l40s": Gpu("NVIDIA L40S", 362e12, 44 * 2**30),
    "h100-pcie": Gpu("NVIDIA H100 PCIe", 756e12, 79 * 2**30),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 989e12, 79 * 2**30),
    "h100-nvl": Gpu("NVIDIA H100 NVL", 835e12, 93 * 2**30),
    "h200": Gpu("NVIDIA H200", 989e12, 139 * 2**30),
    "h200-nvl": Gpu("NVIDIA H200 NVL", 836e12, 139 * 2**30),
    "gh200": Gpu("NVIDIA GH200 .*", 989e12, 94 * 2**30),
    "b200": Gpu("NVIDIA B200", 2250e12, 178 * 2**30),
}


def peak_flops(device_name: str) -> float | None:
    return next((g.flops for g in GPUS.values() if re.fullmatch(g.pattern, device_name)), None)
