"""What the hardware at hand can do. Fast paths are chosen from these answers, never from timings."""

import atexit
import ctypes
import functools
import gc
import math
import os
import platform
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from transept.core.errors import UserError
from transept.core.runtime import cgroups

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # parameters of glibc's mallopt


@functools.cache
def _cpu() -> Mapping[str, Any]:
    return torch.cpu.get_capabilities()


def cpu_has(*features: str) -> bool:
    """Whether the CPU has one of these wide instruction sets, and PyTorch may use it."""
    usable = torch.backends.cpu.get_cpu_capability() not in ("DEFAULT", "AVX2")
    return usable and torch.backends.mkldnn.is_available() and any(_cpu().get(name) for name in features)


@functools.cache
def prefers_onednn() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors, where oneDNN multiplies fp32 twice as fast."""
    return "AMD" in _cpu().get("cpu_name", "") and cpu_has("avx512_f")


def computes_in(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the device has arithmetic units for a 16-bit float type."""
    if device.type == "cuda":
        return dtype == torch.float16 or torch.cuda.get_device_capability(device)[0] >= 8
    if dtype == torch.bfloat16:
        return cpu_has("avx512_bf16", "amx_bf16", "bf16")
    return cpu_has("avx512_fp16", "amx_fp16")


def choose_devices(names: Sequence[str]) -> list[torch.device]:
    """The devices that `-devices` names; by default every GPU, else the CPU. As in PyTorch, cuda is the current GPU."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0  # it also counts GPUs that cannot start
    names = [str(name).lower().removeprefix("cuda:") for name in names] or [str(i) for i in range(count)] or ["cpu"]
    names = [str(torch.cuda.current_device() if count else 0) if name == "cuda" else name for name in names]
    if any(name.startswith("mps") for name in names):
        raise UserError("Apple's GPU (mps) lacks the 64-bit floats that Transept uses. Use -devices cpu, the default.")
    if set(names) == {"cpu"}:
        return [torch.device("cpu")] * len(names)
    if not all(name.isdecimal() for name in names) or len(set(names)) < len(names):
        raise UserError(f"-devices takes different GPU numbers, or cpu once for each rank; not {' '.join(names)}.")
    if missing := [name for name in names if int(name) >= count]:
        remedy = f"The GPUs here are 0 to {count - 1}." if count else "PyTorch sees no GPU here. Use -devices cpu."
        raise UserError(f"-devices names GPU {', '.join(missing)}. {remedy}")
    return [torch.device("cuda", int(name)) for name in names]


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{_cpu().get('cpu_name') or platform.machine()} CPU, {threads} thread{'s' * (threads > 1)}"


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if a CPU quota would throttle that many threads."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, cgroups.cpu_quota()))


def free_memory(device: torch.device) -> int:
    """Bytes that can still be allocated on the device, within the limit of a container or a cluster's job."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return int(min(psutil.virtual_memory().available, cgroups.memory_left()))


def peak_memory(device: torch.device) -> int:
    """The most bytes held so far: tensors on a GPU, the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if platform.system() == "Windows":
        return getattr(psutil.Process().memory_info(), "peak_wset", 0)
    with suppress(OSError):  # on Linux, getrusage's figure starts at the peak of the parent process
        if peak := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return 1024 * int(peak[1])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024)


def tune_process() -> None:
    """Process-wide tuning. The commands call it; a program that imports the library decides for itself."""
    # Every batch shape needs its own generated kernels, and an epoch has more than the default 1,024.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "8192")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or torch.profiler announces its start and stop
    if "OMP_NUM_THREADS" not in os.environ and usable_cores() < torch.get_num_threads():
        torch.set_num_threads(usable_cores())  # PyTorch counts the machine's cores, whatever the quota
    if platform.libc_ver()[0] == "glibc":
        keep_freed_memory(ctypes.CDLL(None))
    _freeze_imports()


@functools.cache
def _freeze_imports() -> None:
    """Hide what exists now from the garbage collector. PyTorch's modules make each full collection slow."""
    gc.freeze()
    if "triton" in sys.modules:  # its bindings would report their frozen objects as leaks, at the exit
        atexit.register(gc.unfreeze)


def keep_freed_memory(libc: Any) -> None:
    """Have glibc's malloc reuse the pages of freed tensors, or every step pays to fault them in again."""
    # Up to 2.34, glibc refuses a threshold above 32 MiB. Setting the other parameter alone would freeze this one
    # at its initial 128 KiB, which is far slower than setting neither.
    if libc.mallopt(_MMAP_THRESHOLD, 256 << 20) or libc.mallopt(_MMAP_THRESHOLD, 32 << 20):
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """Have glibc unmap large tensors as they are freed, from now on. That is slower, but the heap has no holes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 20)
