"""The hardware and library versions that a measurement belongs to."""

import contextlib
import functools
import math
import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil

from autotune import __version__
from autotune.errors import InputError
from autotune.host.sandbox import Confines, Sandbox, SandboxError
from autotune.runtime.cpu import VNNI_FLAGS, cpu_info
from autotune.storage import digest

_BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}
_FP16_FLAGS = {"avx512_fp16", "amx_fp16", "asimdhp"}
_LIBRARIES = (
    "torch", "onnx", "onnxscript", "onnxruntime", "openvino", "nncf", "torch-pruning", "numpy",
    "transformers", "sentence-transformers", "tokenizers", "timm", "torchao", "onnxruntime-gpu",
)  # fmt: skip
_LEAST_CAPABILITY = {"bf16": (8, 0), "tf32": (8, 0), "fp8": (8, 9)}
BUSY_GPU_MEMORY_MB = 2000  # more than our own probe and a desktop use
USABLE_MEMORY_SHARE = 0.9
_FILLERS = ("amd", "intel", "nvidia", "cpu", "core", "processor", "tm")


@dataclass(frozen=True)
class Gpu:
    name: str
    uuid: str
    capability: tuple[int, int]

    def computes_in(self, precision: str) -> bool:
        return self.capability >= _LEAST_CAPABILITY.get(precision, (0, 0))


@dataclass(frozen=True)
class Hardware:
    cpu: str
    flags: list[str]  # those that choose kernels
    cores: list[int]  # those that the search may use
    memory_mb: float
    gpu: Gpu | None = None
    gpu_memory_mb: float | None = None
    trainer: Gpu | None = None  # for recovery, even where the CPU is the target

    @property
    def target(self) -> str:
        return "cuda" if self.gpu else "cpu"

    @property
    def vnni(self) -> bool:
        return not VNNI_FLAGS.isdisjoint(self.flags)

    @property
    def has_int8(self) -> bool:
        """Whether the CPU multiplies int8 in one step. Arm's servers, which list no AVX, all do."""
        return self.vnni or "avx2" not in self.flags

    @property
    def amx(self) -> bool:
        return "amx_bf16" in self.flags

    def computes_in(self, precision: str) -> bool:
        """Whether the target has instructions for this precision."""
        if self.gpu:
            return self.gpu.computes_in(precision)
        needed = {"bf16": _BF16_FLAGS, "fp16": _FP16_FLAGS}.get(precision, set())
        return precision == "fp32" or not needed.isdisjoint(self.flags)

    @property
    def kind(self) -> str:
        """A name for aliases, the same for all machines whose timings can be compared."""
        words = re.findall(r"[a-z0-9]{2,}", (self.gpu.name if self.gpu else self.cpu).lower())
        model = [word for word in words if word not in _FILLERS][:3]
        return "-".join([*model, f"{len(self.cores)}c", digest(self.describe())[:4]])

    def confines(self, log: Path, deadline: float = math.inf) -> Confines:
        """For a sandbox that has this machine to itself."""
        gpu, memory_mb = self.gpu.uuid if self.gpu else None, USABLE_MEMORY_SHARE * self.memory_mb
        return Confines(self.cores, gpu=gpu, memory_mb=memory_mb, deadline=deadline, log=log)

    def describe(self) -> dict[str, str]:
        facts = {"cpu": self.cpu, "cpu_flags": " ".join(self.flags), "cores": str(len(self.cores))}
        return facts | {"target": self.target} | ({"gpu": self.gpu.name} if self.gpu else {})


def detect_hardware(
    target: str = "cpu",
    max_cores: int | None = None,
    gpu_memory_mb: float | None = None,
    may_use_gpu: bool = True,
) -> Hardware:
    notable = VNNI_FLAGS | _BF16_FLAGS | _FP16_FLAGS | {"avx2", "avx512f"}
    allowed = min(_cpu_quota(), max_cores or math.inf, os.cpu_count() or 1)
    gpu = _idle_gpu() if may_use_gpu else None
    if target == "cuda" and gpu is None:
        raise InputError("`target: cuda` needs an idle GPU that PyTorch can use; none was found.")
    return Hardware(
        cpu=cpu_info("model name") or platform.machine(),
        flags=sorted(notable.intersection(cpu_info("flags", "Features").split())),
        cores=sorted(os.sched_getaffinity(0))[: max(1, int(allowed))],
        memory_mb=min(psutil.virtual_memory().available, _cgroup("memory.max")[0]) / 1e6,
        gpu=None if target == "cpu" else gpu,
        gpu_memory_mb=gpu_memory_mb,
        trainer=gpu,
    )


def installed_gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    asked = subprocess.run(query, capture_output=True, text=True, timeout=60)
    return [] if asked.returncode else sorted(set(asked.stdout.splitlines()))


@functools.cache
def is_installed(distribution: str) -> bool:
    return any(True for _ in metadata.distributions(name=distribution))


@functools.cache
def has_compiler() -> bool:
    """The one that Inductor calls."""
    return shutil.which(os.environ.get("CXX", "g++")) is not None


def library_versions() -> dict[str, str]:
    versions = {"autotune": __version__, "python": platform.python_version()}
    return versions | {
        n: found.version for n in _LIBRARIES for found in metadata.distributions(name=n)
    }


def _cgroup(name: str) -> list[float]:
    path = Path("/sys/fs/cgroup", name)
    words = path.read_text().split() if path.exists() else ["max"]
    return [math.inf if word == "max" else float(word) for word in words]


def _cpu_quota() -> float:
    quota, *period = _cgroup("cpu.max")
    return quota / period[0] if period else quota


def _idle_gpu() -> Gpu | None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(64))))
    if not visible or not shutil.which("nvidia-smi"):
        return None
    # A broken driver must not stop a search that can do without the GPU.
    with contextlib.suppress(SandboxError), Sandbox(Confines(gpu=visible, timeout_s=60)) as sandbox:
        return sandbox.call(_first_idle_gpu)
    return None


def _first_idle_gpu() -> Gpu | None:
    import torch

    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        free, total = torch.cuda.mem_get_info(index)
        if (total - free) / 1e6 < BUSY_GPU_MEMORY_MB:
            return gpu_at(index)
    return None


def gpu_at(index: int) -> Gpu:
    import torch

    device = torch.cuda.get_device_properties(index)
    return Gpu(device.name, f"GPU-{device.uuid}", (device.major, device.minor))
