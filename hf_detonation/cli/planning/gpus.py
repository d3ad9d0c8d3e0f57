"""What a GPU holds, and how long it takes for a step. These are estimates from its data sheet."""

import re
from typing import NamedTuple

from ...config.validation import either


class Gpu(NamedTuple):
    teraflops: float
    """Dense, at 16 bits with 32-bit sums."""
    gigabytes: float


# A name stands for the largest of its kind. A size may follow it, as in "A100 40GB".
GPUS = {
    "B200": Gpu(2250, 180),
    "H200": Gpu(989, 141),
    "H100 PCIe": Gpu(756, 80),
    "H100": Gpu(989, 80),
    "A100": Gpu(312, 80),
    "V100": Gpu(125, 32),
    "L40S": Gpu(362, 48),
    "L40": Gpu(181, 48),
    "L4": Gpu(121, 24),
    "A40": Gpu(150, 48),
    "A10G": Gpu(70, 24),
    "A10": Gpu(125, 24),
    "T4": Gpu(65, 16),
    "A6000": Gpu(155, 48),
    "5090": Gpu(209, 32),
    "4090": Gpu(165, 24),
    "3090": Gpu(71, 24),
    "MI300X": Gpu(1307, 192),
}
UTILISATION = 0.4
"""The share of the peak that a well-tuned step of a transformer reaches."""
# The driver, NCCL and the allocator's gaps take the rest.
_USABLE = 0.9
_SIZE = r"(\d+\.?\d*)(?:([gm])(?:i?b)?)?"


def gpu_named(name: str) -> Gpu:
    """As `nvidia-smi` or a price list writes it, or as `TERAFLOPS:GIGABYTES`."""
    if own := re.fullmatch(r"([1-9]\d*\.?\d*):([1-9]\d*\.?\d*)", name.strip()):
        return Gpu(*map(float, own.groups()))
    words = re.findall(r"\d+\.\d+[a-z]*|[a-z]*\d+[a-z]*|[a-z]+", re.sub(r"(?<=\d) (?=[gm]i?b)|rtx", "", name.lower()))
    for known, gpu in GPUS.items():
        if set(own_words := known.lower().split()) <= set(words):
            sizes = [size for word in words if word not in own_words and (size := re.fullmatch(_SIZE, word))]
            if len(sizes) <= 1 and all(size[1] != "0" for size in sizes):
                gigabytes = (float(size[1]) / (1024 if size[2] == "m" else 1) for size in sizes)
                return gpu._replace(gigabytes=next(gigabytes, gpu.gigabytes))
    raise ValueError(
        f"--gpu {name!r} is not known; choose {either(GPUS)}. For another, give its dense 16-bit teraflops and its "
        "gigabytes, as in --gpu 312:80."
    )


def seconds_for(operations: float, gpu: Gpu) -> float:
    return operations / (UTILISATION * 1e12 * gpu.teraflops)


def usable_bytes(gpu: Gpu) -> float:
    return _USABLE * gpu.gigabytes * 2**30
