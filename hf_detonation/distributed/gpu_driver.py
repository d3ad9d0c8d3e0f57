"""Notices a GPU that torch cannot use. torch then reports no GPU at all, and every library falls back on the CPU."""

import os
import re
import subprocess
from typing import NamedTuple

from packaging.version import Version

_ANSWER_SECONDS = 30
# SLURM hides the GPUs from a job that asked for none with the last of these.
_HIDING = ("", "-1", "NoDevFiles")
_TO_USE_THE_CPU = "To train on the CPU instead, set CUDA_VISIBLE_DEVICES= (empty), or pass use_cpu=True."


class _Build(NamedTuple):
    tag: str
    cuda: int
    """The major version that the driver must support."""
    least_capability: float
    most_capability: float
    last_torch: str | None


# From the table of CUDA builds in PyTorch's RELEASE.md, the best first.
_BUILDS = (
    _Build("cu130", 13, 7.5, float("inf"), None),
    _Build("cu126", 12, 5.0, 9.0, "2.14.0"),
    _Build("cu128", 12, 7.5, 12.0, "2.11.0"),
)
_LEAST_DRIVER = {12: 525, 13: 580}


def environment_hides_gpus() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "all").strip() in _HIDING


def environment_asks_for_cpu() -> bool:
    use_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "t", "yes", "y", "on")
    return use_cpu or environment_hides_gpus()


def check_gpu_is_usable() -> None:
    """Raises if this machine has an NVIDIA GPU that torch cannot use, unless the environment asks for the CPU."""
    if environment_asks_for_cpu():
        return
    import torch  # only now, since `launch` has no other use for it

    if torch.cuda.is_available():
        return
    listed, report = _ask_nvidia_smi()
    if listed or "mismatch" in report or torch.cuda.device_count():  # torch counts GPUs without starting CUDA
        raise ValueError(
            f"This machine has a GPU that torch cannot use, so training would run on the CPU. {_cause(report)} "
            f"{_TO_USE_THE_CPU}"
        )


def _ask_nvidia_smi(*flags: str) -> tuple[bool, str]:
    """Whether it has found a GPU, and what it has printed. One that hangs is waiting for a GPU."""
    try:
        ended = subprocess.run(
            ["nvidia-smi", *flags], capture_output=True, text=True, errors="replace", timeout=_ANSWER_SECONDS
        )
    except OSError:
        return False, ""
    except subprocess.TimeoutExpired:
        return True, ""
    return ended.returncode == 0 and "No devices were found" not in ended.stdout, ended.stdout + ended.stderr


def _cause(report: str) -> str:
    """With the way out."""
    import torch

    if "mismatch" in report:
        return "The driver's libraries do not match its kernel module, as after an update. Restart the machine."
    driver = re.search(r"(?:Driver|KMD) Version: *(\d[\d.]*)", report)
    supported = re.search(r"CUDA (?:UMD )?Version: *((\d+)\.\d+)", report)
    # A driver runs the builds for all of CUDA's minor versions. Builds for CUDA 12 run on the most drivers.
    major, own = int(supported[2]) if supported else 12, f"torch {torch.__version__}"
    if torch.version.cuda is None:
        cause, update = f"{own} is built without CUDA.", ""
    elif major < (needed := int(torch.version.cuda.partition(".")[0])):
        has = f"its driver {driver[1]} supports CUDA {supported[1]}" if driver and supported else "its driver is older"
        cause = f"{own} is built for CUDA {torch.version.cuda}, and {has}."
        update = f" Or update the driver to {_LEAST_DRIVER.get(needed, 'the newest')} or later."
    else:
        return (
            f"{own} fits the driver, but CUDA does not start; `python -c 'import torch; torch.cuda.init()'` says why. "
            "Check that CUDA_VISIBLE_DEVICES names a GPU that exists, and restart the container or the machine."
        )
    if line := _install_line(major, _capabilities()):
        return f"{cause} Run `{line}`, with the same version of torch on every node.{update}"
    return (
        f"{cause} No build of torch 2.11 or newer fits this driver. Update it to {_LEAST_DRIVER[13]} or later, and run "
        f"`{_install_line(13, _capabilities()) or _install_line(13, [])}`."
    )


def _capabilities() -> list[float]:
    _, report = _ask_nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader")
    return [float(each) for each in re.findall(r"^\s*(\d{1,2}\.\d)\s*$", report, re.MULTILINE)]


def _install_line(cuda: int, capabilities: list[float]) -> str | None:
    """For the installed version of torch, if that has a build which fits."""
    import torch

    for build in _BUILDS:
        if build.cuda <= cuda and all(build.least_capability <= each <= build.most_capability for each in capabilities):
            version = Version(Version(torch.__version__).base_version)
            if build.last_torch and version.release[:2] > Version(build.last_torch).release[:2]:
                version = Version(build.last_torch)
            return f"pip install torch=={version}+{build.tag} --index-url https://download.pytorch.org/whl/{build.tag}"
    return None
