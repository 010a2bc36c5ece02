"""Finds the GPU, and compiles for one with NVRTC. Only this file imports cuda-bindings."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from edgessm.errors import EdgessmError
from edgessm.targets.packages import gpu_requirement

# Without contraction every operation rounds as it does in the C engine. 177 is "never used".
NVRTC_FLAGS = ["--std=c++17", "--fmad=false", "--diag-suppress=177"]
INSTALL = (
    f"Run `pip install '{gpu_requirement(12)}'` (JetPack 6) or "
    f"`pip install '{gpu_requirement(13)}'`, whichever matches the driver."
)


class GpuError(EdgessmError):
    """A GPU or one of its libraries is missing, or has failed."""


class Device(NamedTuple):
    handle: Any
    name: str
    architecture: int  # 87 for sm_87
    driver_version: int  # 12060 for CUDA 12.6


def bindings(library: str) -> Any:
    """The module of cuda-bindings for `driver` or `nvrtc`."""
    try:
        return import_module(f"cuda.bindings.{library}")
    except ImportError:
        raise GpuError(f"Using a GPU needs the package cuda-bindings. {INSTALL}") from None


def call(function: Callable[..., tuple], *arguments: Any) -> Any:
    """Call into CUDA, raise if it reports an error, and return whatever else it gives."""
    status, *results = function(*arguments)
    if status:
        advice = "Free some of its memory" if "MEMORY" in status.name else "Run `edgessm doctor`"
        raise GpuError(f"The GPU failed: {function.__name__} gave {status.name}. {advice}.")
    return results[0] if len(results) == 1 else results


def find_device() -> Device:
    """The first GPU. `CUDA_VISIBLE_DEVICES` chooses among several."""
    driver = bindings("driver")
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:
        raise GpuError(
            "There is no NVIDIA driver here. Install one (on a Jetson, JetPack has it; in a "
            "container, pass --gpus all), or use the native back end."
        ) from None
    if status:
        raise GpuError(
            f"The NVIDIA driver finds no GPU that it can use ({status.name}). Check `nvidia-smi` "
            "and CUDA_VISIBLE_DEVICES, or use the native back end."
        )
    handle, attributes = call(driver.cuDeviceGet, 0), driver.CUdevice_attribute
    major, minor = (
        call(driver.cuDeviceGetAttribute, attribute, handle)
        for attribute in (
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    name = call(driver.cuDeviceGetName, 256, handle).split(b"\0")[0].decode(errors="replace")
    return Device(handle, name, 10 * major + minor, call(driver.cuDriverGetVersion))


def nvrtc_version() -> tuple[int, int]:
    try:
        major, minor = call(bindings("nvrtc").nvrtcVersion)
    except RuntimeError:
        raise GpuError(f"CUDA's run-time compiler, NVRTC, is missing. {INSTALL}") from None
    return major, minor


def compile_cubin(source: Path, architecture: int) -> bytes:
    """Machine code for one architecture, so that the driver need not be as new as NVRTC."""
    (major, minor), nvrtc = nvrtc_version(), bindings("nvrtc")
    if architecture not in call(nvrtc.nvrtcGetSupportedArchs):
        raise GpuError(f"NVRTC {major}.{minor} cannot compile for sm_{architecture}. {INSTALL}")
    headers = sorted([*source.parent.glob("*.h"), *source.parent.glob("*.cuh")])
    texts, names = [h.read_bytes() for h in headers], [h.name.encode() for h in headers]
    program = call(
        nvrtc.nvrtcCreateProgram, source.read_bytes(), b"kernels.cu", len(headers), texts, names
    )
    try:
        flags = [flag.encode() for flag in (*NVRTC_FLAGS, f"-arch=sm_{architecture}")]
        if nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]:
            log = bytearray(call(nvrtc.nvrtcGetProgramLogSize, program))
            call(nvrtc.nvrtcGetProgramLog, program, log)
            raise GpuError(
                f"NVRTC {major}.{minor} could not compile {source}. Use the native back end.\n"
                f"{log[:-1][:2000].decode(errors='replace')}"
            )
        cubin = bytearray(call(nvrtc.nvrtcGetCUBINSize, program))
        call(nvrtc.nvrtcGetCUBIN, program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
