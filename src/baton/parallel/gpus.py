"""Peak rates and memory of the GPUs that Baton knows. Any other gets no MFU.

The rates are dense bf16: half of what NVIDIA quotes "with sparsity". A card without bf16 trains in
fp32, and has its fp32 rate here. All are NVIDIA's datasheet figures, as tabulated in
`lightning.fabric.utilities.throughput` (T4, V100, A100, H100, L4, L40), at
github.com/astroC86/gpu-datasheet (A40, H200) and github.com/winston-zhang-orz/gpu-specs (L40S),
and in `nanochat/common.py` of github.com/karpathy/nanochat (H100 NVL, H200 NVL, B200). A GH200
has the rate of its H100 chip: 132 multiprocessors at 1,980 MHz (github.com/mredenti/PowerCapping).
"""

import re
import subprocess
import warnings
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


# How each of this module's explanations begins.
NO_GPU = "torch cannot use a GPU"
_LEAST_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version
# The releases of torch that have a build for Blackwell with CUDA 12, by their own lists.
_FOR_BLACKWELL = {"2.11": "12.8", "2.13": "12.9"}


@dataclass(frozen=True)
class Card:
    name: str
    driver: str
    capability: float


def nvidia_smi(*arguments: str) -> list[str]:
    """Its lines; none if it is missing or fails."""
    try:
        done = subprocess.run(
            ["nvidia-smi", *arguments], capture_output=True, text=True, check=True, timeout=60
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return done.stdout.splitlines()


def first_card() -> Card | None:
    """As the driver reports it, which it does even where torch sees nothing."""
    # Drivers before 510 refuse the first question. They are too old for any build.
    for fields in ("name,driver_version,compute_cap", "name,driver_version"):
        for line in nvidia_smi(f"--query-gpu={fields}", "--format=csv,noheader"):
            if found := re.match(r"([^,]+), (\d[\d.]*)(?:, (\d+\.\d))?", line):
                return Card(found[1], found[2], float(found[3] or 0))
    return None


def torch_build() -> str:
    import torch

    kind = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU alone"
    return f"torch {_release()}, built for {kind}"


def why_no_gpu() -> str | None:
    """None if torch can use this machine's GPUs."""
    import torch

    with warnings.catch_warnings(record=True, action="always") as complaints:
        if (available := torch.cuda.is_available()) and _has_kernels():
            return None
    if (card := first_card()) is None:
        return f"{NO_GPU}: nvidia-smi finds none on this machine. This is {torch_build()}."
    facts = f"{NO_GPU}: this is {torch_build()}, and the {card.name} has driver {card.driver}."
    if torch.version.cuda and not available and _driver_runs(card, torch.version.cuda):
        said = f"torch says: {complaints[0].message}" if complaints else "torch sees no device."
        return f"{facts} They fit, but {said} Check CUDA_VISIBLE_DEVICES and the job's GPUs."
    fitting = fitting_cuda(card, _release())
    if fitting is None:
        advice = "ask the administrators for a newer driver"
        if card.capability >= 10:
            advice += f", or install torch {max(_FOR_BLACKWELL)}"
        return f"{facts} No build of this torch fits both: {advice}."
    tag = "cu" + fitting.replace(".", "")
    return (
        f"{facts} The build for CUDA {fitting} fits that GPU and driver: pip install "
        f"torch=={_release()}+{tag} --index-url https://download.pytorch.org/whl/{tag}"
    )


def build_fits() -> bool:
    """Whether torch's build is not to blame for `why_no_gpu`. A card may have left the bus."""
    import torch

    if not torch.version.cuda:
        return False
    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available():  # so it has no kernels for this GPU
            return False
    card = first_card()
    return card is None or _driver_runs(card, torch.version.cuda)


def fitting_cuda(card: Card, release: str) -> str | None:
    """The CUDA version of a published build, after `torch.cuda.PYTORCH_RELEASES_CODE_CC`."""
    if _driver_runs(card, "13.0") and card.capability >= 7.5:
        return "13.0"
    if _driver_runs(card, "12.6") and 5 <= card.capability < 10:
        return "12.6"
    if card.capability >= 10:  # Blackwell, whose first driver is 570
        return _FOR_BLACKWELL.get(release.rpartition(".")[0])
    return None


def _driver_runs(card: Card, cuda: str) -> bool:
    return int(card.driver.split(".")[0]) >= _LEAST_DRIVER.get(cuda.split(".")[0], 0)


def _release() -> str:
    import torch

    return torch.__version__.split("+")[0]


def _has_kernels() -> bool:
    """Machine code serves later GPUs of its own generation, and PTX all later ones."""
    import torch

    if not torch.version.cuda:  # ROCm
        return True
    major, minor = torch.cuda.get_device_capability()
    for architecture in torch.cuda.get_arch_list():
        kind, _, number = architecture.partition("_")
        built = divmod(int(number.rstrip("af")), 10)
        if built <= (major, minor) and (kind == "compute" or built[0] == major):
            return True
    return False
