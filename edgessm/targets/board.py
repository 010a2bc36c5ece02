"""Which machine this is. Only the standard library is used, since nothing is installed yet."""

import ctypes
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from edgessm.targets.conditions import read_fact
from edgessm.targets.profiles import TARGETS

# By the release of Jetson Linux (L4T). A key stands for its later revisions too.
_JETPACKS = {(32, 0): "4", (34, 0): "5", (36, 0): "6.0", (36, 4): "6.1 or 6.2", (38, 0): "7"}
_LAST_KNOWN_L4T = 39


@dataclass(frozen=True)
class Gpu:
    name: str
    sm: int
    cuda_major: int  # of the newest CUDA that its driver runs


@dataclass(frozen=True)
class Board:
    machine: str
    target: str | None  # what to pass to `--target`; None if none fits
    model: str | None = None  # from the device tree
    l4t: str | None = None
    jetpack: str | None = None

    def __str__(self) -> str:
        release = [f"JetPack {self.jetpack}"] * bool(self.jetpack)
        release += [f"L4T {self.l4t}"] * bool(self.l4t)
        return ", ".join([self.model or self.machine, *release])


def identify_board(root: Path = Path("/"), machine: str | None = None) -> Board:
    """The board whose /etc and /proc lie under `root`."""
    machine = machine or platform.machine()
    chips = {name.removeprefix("nvidia,") for name in _device_tree(root, "compatible")}
    fitting = [target for target in TARGETS if target.soc in chips]
    fitting += [target for target in TARGETS if (target.machine, target.soc) == (machine, None)]
    l4t = _l4t(root)
    return Board(
        machine=machine,
        target=fitting[0].name if fitting else None,
        model=next(iter(_device_tree(root, "model")), None),
        l4t=".".join(map(str, l4t)) or None,
        jetpack=_jetpack(l4t),
    )


def find_gpu() -> Gpu | None:
    """The first GPU, asked of the driver itself, since it decides which bindings to install."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    name = ctypes.create_string_buffer(256)
    device, major, minor, version = (ctypes.c_int() for _ in range(4))
    if (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
        or driver.cuDriverGetVersion(ctypes.byref(version))
    ):
        return None
    return Gpu(name.value.decode(), 10 * major.value + minor.value, version.value // 1000)


def _device_tree(root: Path, name: str) -> list[str]:
    """A property's strings. Containers often hide /proc's link to the tree, but not /sys."""
    text = read_fact(root / "proc/device-tree" / name)
    text = text or read_fact(root / "sys/firmware/devicetree/base" / name)
    return [part.strip() for part in text.split("\0") if part.strip()]


def _l4t(root: Path) -> tuple[int, ...]:
    release = read_fact(root / "etc/nv_tegra_release")
    found = re.search(r"R(\d+) \(release\), REVISION: (\d+(?:\.\d+)*)", release)
    return tuple(map(int, [found[1], *found[2].split(".")])) if found else ()


def _jetpack(l4t: tuple[int, ...]) -> str | None:
    earlier = [release for release in _JETPACKS if release <= l4t]
    return _JETPACKS[max(earlier)] if earlier and l4t[0] <= _LAST_KNOWN_L4T else None
