"""Chooses how to compute on this machine, and says why."""

import ctypes
import importlib.util
import logging
import os
import platform
import resource
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch

from nanochat.config import Execution
from nanochat.device.ranks import Ranks
from nanochat.errors import UserError, first_line
from nanochat.store.records import Choices

# Dense bf16 TFLOP/s. The first entry whose words are all in the card's name applies.
PEAK_TFLOPS = {
    "H100 NVL": 835,
    "H100 PCIE": 756,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "GB200": 2500,
    "B200": 2250,
    "GEFORCE RTX 4090": 165,
    "V100": 125,
}
# Work at which compiling repays itself: a few minutes of it uncompiled.
COMPILE_FROM_FLOPS = {"cuda": 1e16, "cpu": 4e13}
DRIVER_FOR_CUDA = {"12": 525, "13": 580}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runtime:
    """What can be settled without the model. `train.setup` settles the rest by measuring."""

    device: torch.device
    dtype: torch.dtype
    compile: bool
    fp8: bool | None  # None: measure
    kernels: bool | None  # the fused ones. None: those that measure faster
    cuda_graphs: bool
    attention: str
    device_batch_size: int
    ranks: Ranks
    reasons: dict[str, str]

    @property
    def table_itemsize(self) -> int:
        return 2 if self.dtype == torch.bfloat16 else 4

    def describe(self) -> Choices:
        peak = peak_flops(hardware_name(self.device)) if self.device.type == "cuda" else None
        return {
            "device": self.device.type,
            "hardware": hardware_name(self.device),
            "processes": self.ranks.size,
            "dtype": str(self.dtype).removeprefix("torch."),
            "compile": self.compile,
            "fp8": self.fp8,
            "cuda_graphs": self.cuda_graphs,
            "torch": str(torch.__version__),
            "threads": torch.get_num_threads(),
            "peak_flops": peak and peak * self.ranks.size,
            "reasons": dict(self.reasons),
        }


def choose_runtime(execution: Execution, flops: float, ranks: Ranks = Ranks()) -> Runtime:
    """`flops` is the whole run's, not what is left of it, so that a resume makes the same choices."""
    reasons, fp8 = {}, execution.fp8
    device, reasons["device"] = _choose_device(execution.device)
    if device.type == "mps" and ranks.size > 1:
        raise UserError("MPS takes only one process. Leave out --nproc, or pass --device cpu.")
    if execution.cuda_graphs and device.type != "cuda":
        raise UserError("--cuda-graphs needs a CUDA GPU. Leave it out.")
    dtype, reasons["dtype"] = _choose_dtype(execution.dtype, device)
    compiled, reasons["compile"] = _choose_compile(execution.compile, device, flops)
    if fp8 is not False:
        reasons["fp8"] = "as asked"
        if obstacle := fp8_obstacle(device, dtype):
            log.warning("FP8 is off, and the run goes on in %s: %s.", str(dtype).removeprefix("torch."), obstacle)
            fp8, reasons["fp8"] = False, obstacle
    kernels, reasons["kernels"] = _choose_kernels(execution.kernels, device, dtype, compiled)
    settings = (execution.cuda_graphs, execution.attention, execution.device_batch_size)
    return Runtime(device, dtype, compiled, fp8, kernels, *settings, ranks, reasons)


def _choose_kernels(
    wanted: bool | None, device: torch.device, dtype: torch.dtype, compiled: bool
) -> tuple[bool | None, str]:
    obstacle = kernels_obstacle(device, dtype)
    if wanted and obstacle:
        raise UserError(f"--kernels 1 cannot work: {obstacle}. Mend that, or leave the flag out.")
    if wanted is not None:
        return wanted, "as asked, where they match the model" if wanted else "as asked"
    if obstacle:
        return False, obstacle
    if interpreting():
        return True, "in Triton's interpreter, where they match the model"
    if not compiled:
        return False, "the run is not compiled"
    return None, "those that match the model and are faster"


def kernels_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if interpreting():
        if device.type != "cpu":
            return "TRITON_INTERPRET is set, which is for a CPU"
    elif device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return "they need an Ampere or newer GPU, or TRITON_INTERPRET=1 on a CPU"
    elif obstacle := compile_obstacle(device):  # Triton builds its launchers in C
        return obstacle
    if dtype != torch.bfloat16 and (dtype != torch.float32 or device.type == "cuda"):
        return "they need --dtype bfloat16"
    return None if importlib.util.find_spec("triton") else "triton is not installed"


def interpreting() -> bool:
    """Whether Triton runs kernels in Python, which checks their numbers without a GPU."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def fp8_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9):
        return "it needs a GPU of compute capability 8.9 or more"
    return None if dtype == torch.bfloat16 else "it needs --dtype bfloat16"


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()


def configure_torch(runtime: Runtime) -> None:
    # On Hopper SDPA would prefer cuDNN, which builds a plan for each new shape. Only `attention.cudnn` asks for it.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if runtime.device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    if runtime.device.type == "cpu":
        _keep_freed_memory()
    if runtime.compile:
        configure_compiler()


def configure_compiler() -> None:
    import torch._inductor.config
    from torch._functorch.autograd_function import autograd_function_apply

    torch._dynamo.config.recompile_limit = 64  # one for each shape of matrix, not a leak
    # Or each start would trace a model with an autograd.Function again. Both of its passes are in the cache's key.
    autograd_function_apply._cacheable = True
    torch._inductor.config.unsafe_marked_cacheable_functions = {  # and one that asks for cuDNN's attention
        f"torch.nn.attention.{name}": str(torch.__version__) for name in ("_backend_from_string", "_sdpa_kernel")
    }


def _keep_freed_memory() -> None:
    """glibc hands large blocks back at once, and faulting them in again can take half of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def _choose_device(wanted: str) -> tuple[torch.device, str]:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if wanted in ("auto", "cuda") and (fault := driver_fault()):
        if wanted == "cuda":
            raise UserError(f"These settings need a CUDA GPU. {fault}")
        log.warning("No GPU is used. %s", fault)
    if wanted == "auto":
        return torch.device(next(name for name in present if present[name])), "the best one found"
    if not present[wanted]:
        raise UserError(
            f"These settings need a {wanted.upper()} GPU, and torch {torch.__version__} finds none here. "
            "Run on a machine with one, try the `main` preset, or pass --device cpu (-P device=cpu to mlflow run)."
        )
    return torch.device(wanted), "as asked"


def driver_fault() -> str | None:
    """Why torch cannot use the NVIDIA driver that this machine has, with the remedy."""
    if torch.cuda.is_available() or not shutil.which("nvidia-smi"):
        return None
    try:
        version = driver_version()
    except (OSError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stdout", None) or first_line(error)).strip()
        return f"nvidia-smi fails ({said}). Reinstall the NVIDIA driver, or reboot after an upgrade."
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA. Install PyPI's torch, which has it."
    needed = DRIVER_FOR_CUDA.get(torch.version.cuda.split(".")[0], 0)
    if int(version.split(".")[0]) < needed:
        return (
            f"The NVIDIA driver, {version}, is too old for torch's CUDA {torch.version.cuda}. "
            f"Install driver {needed} or newer, or a torch that is built for an older CUDA."
        )
    return None


def driver_version() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.partition("\n")[0]


def _choose_dtype(wanted: str, device: torch.device) -> tuple[torch.dtype, str]:
    if wanted != "auto":
        return getattr(torch, wanted), "as asked"
    if _has_bfloat16(device):
        return torch.bfloat16, "the hardware has it"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0):
        return torch.float16, "no bfloat16 on this card, so the loss is scaled"
    return torch.float32, "no fast bfloat16 here"


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def _choose_compile(wanted: bool | None, device: torch.device, flops: float) -> tuple[bool, str]:
    obstacle = compile_obstacle(device)
    if wanted and obstacle:
        raise UserError(f"--compile cannot work: {obstacle}. Mend that, or pass --compile 0.")
    if wanted is not None:
        return wanted, "as asked"
    if obstacle:
        return False, obstacle
    if not repays_compiling(device.type, flops):
        return False, "too short a run to repay it"
    return True, "the run is long enough to repay it"


def repays_compiling(device_type: str, flops: float) -> bool:
    return device_type in COMPILE_FROM_FLOPS and flops >= COMPILE_FROM_FLOPS[device_type]


def compile_obstacle(device: torch.device) -> str | None:
    if device.type == "mps":
        return "it is not supported on MPS"
    variable, names = ("CC", ["gcc", "clang"]) if device.type == "cuda" else ("CXX", ["g++"])
    names = [os.environ[variable]] if os.environ.get(variable) else names
    if not any(shutil.which(name) for name in names):
        return f"the compiler {names[0]} is not installed"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers (python3-dev) are not installed"
    return None


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} {device.type.upper()}"


def peak_flops(card: str) -> float | None:
    """None for an unknown card: no MFU is better than a wrong one."""
    words = set(card.upper().replace("-", " ").split())
    if "LAPTOP" in words or "MIG" in words:
        return None
    return next((tflops * 1e12 for name, tflops in PEAK_TFLOPS.items() if words >= set(name.split())), None)


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
