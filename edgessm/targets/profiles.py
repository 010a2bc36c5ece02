"""The devices that `--target` names."""

from dataclasses import dataclass

from edgessm.errors import ExportError


@dataclass(frozen=True)
class Target:
    """A kind of Linux machine. Its library picks the CPU's instructions when it is loaded."""

    name: str
    machine: str  # as `uname -m` prints it
    soc: str | None = None  # a Jetson's chip, as its device tree names it
    aliases: tuple[str, ...] = ()


def _jetson(family: str, soc: str, *modules: str) -> Target:
    """Modules go before or after the family: both "AGX Orin" and "Orin Nano" are NVIDIA's."""
    names = [family, *(f"{family}-{m}" for m in modules), *(f"{m}-{family}" for m in modules)]
    aliases = (*names, *(f"jetson-{name}" for name in names))
    return Target(f"jetson-{family}", "aarch64", soc, aliases)


TARGETS = (
    _jetson("orin", "tegra234", "nano", "nano-super", "nx", "agx"),
    _jetson("xavier", "tegra194", "nx", "agx"),
    _jetson("thor", "tegra264", "agx"),
    Target("aarch64", "aarch64", aliases=("arm64",)),
    Target("x86-64", "x86_64", aliases=("amd64",)),
    Target("cuda", "x86_64"),
)


def find_target(name: str | None) -> Target | None:
    """The target of that name, in any case and with any separator. None stands for the host."""
    spelling = "-".join((name or "host").lower().replace("_", " ").split())
    if spelling == "host":
        return None
    for target in TARGETS:
        if spelling in (target.name, *target.aliases):
            return target
    names = ", ".join(target.name for target in TARGETS)
    raise ExportError(f"There is no target {name!r}. Use {names} or host.")
