"""Peak rates and memory of the GPUs that Baton knows. Any other gets no MFU.

The rates are dense bf16: half of what NVIDIA quotes "with sparsity". A card without bf16 trains in
fp32, and has its fp32 rate here. All are NVIDIA's datasheet figures, as tabulated in
`lightning.fabric.utilities.throughput` (T4, V100, A100, H100, L4, L40), at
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
    has_bf16: bool = True


GPUS = {
    "t4": Gpu("Tesla T4", 8.1e12, 14 * 2**30, has_bf16=False),
    "v100-16gb": Gpu("Tesla V100-SXM2-16GB", 15.7e12, 15 * 2**30, has_bf16=False),
    "v100": Gpu("Tesla V100-SXM2-32GB", 15.7e12, 31 * 2**30, has_bf16=False),
    "a40": Gpu("NVIDIA A40", 149.7e12, 45 * 2**30),
    "a100-40gb": Gpu("NVIDIA A100-(SXM4|PCIE)-40GB", 312e12, 39 * 2**30),
    "a100": Gpu("NVIDIA A100(-SXM4-80GB| 80GB PCIe)", 312e12, 79 * 2**30),
    "l4": Gpu("NVIDIA L4", 121e12, 22 * 2**30),
    "l40": Gpu("NVIDIA L40", 181e12, 44 * 2**30),
    "l40s": Gpu("NVIDIA L40S", 362e12, 44 * 2**30),
    "h100-pcie": Gpu("NVIDIA H100 PCIe", 756e12, 79 * 2**30),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 989e12, 79 * 2**30),
    "h100-nvl": Gpu("NVIDIA H100 NVL", 835e12, 93 * 2**30),
    "h200": Gpu("NVIDIA H200", 989e12, 139 * 2**30),
    "h200-nvl": Gpu("NVIDIA H200 NVL", 836e12, 139 * 2**30),
    "gh200": Gpu("NVIDIA GH200 .*", 989e12, 94 * 2**30),
    "b200": Gpu("NVIDIA B200", 2250e12, 178 * 2**30),
}


def peak_flops(device_name: str, *, bf16: bool = True) -> float | None:
    """None for an unknown card, and for a precision other than the one that it has a rate for."""
    for gpu in GPUS.values():
        if re.fullmatch(gpu.pattern, device_name) and gpu.has_bf16 == bf16:
            return gpu.flops
    return None
