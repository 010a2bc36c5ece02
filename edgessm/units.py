"""Names, counts, times, sizes and energies, as people write them."""

import math
import re
import unicodedata
from numbers import Integral
from typing import NamedTuple

from edgessm.errors import EdgessmError


class Units(NamedTuple):
    shown: dict[str, float]  # in rising order; a bare number is in the unit whose factor is 1
    also_read: dict[str, float] = {}

    def show(self, value: float) -> str:
        rounded = float(f"{value:.3g}")
        fitting = [unit for unit, factor in self.shown.items() if factor <= rounded]
        unit = fitting[-1] if fitting else next(iter(self.shown))
        return f"{rounded / self.shown[unit]:,.4g} {unit}"

    def read(self, given: str | float, option: str) -> float:
        factors = {
            _plain_unit(unit): x for unit, x in (self.shown | self.also_read | {"": 1}).items()
        }
        found = re.fullmatch(r"(\d*\.?\d+(?:e[+-]?\d+)?) ?(\D*)", _plain_unit(str(given)))
        value = float(found[1]) * factors.get(found[2], 0) if found else 0
        if not 0 < value < math.inf:
            raise EdgessmError(
                f"{option} {given}: pass a positive number and one of {', '.join(self.shown)}."
            )
        return value


def check_count(option: str, value: object, minimum: int, maximum: float = 1e18) -> None:
    if not (isinstance(value, Integral) and minimum <= int(value) <= maximum):
        raise EdgessmError(f"{option} {value}: pass a whole number, {minimum} or more.")


def plain(name: str) -> str:
    """A column's name without the differences that people do not mean."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def _plain_unit(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().lower().replace("μ", "u")


MICROSECONDS = Units({"ns": 1e-3, "µs": 1, "ms": 1e3, "s": 1e6})
BYTES = Units({"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}, {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30})
JOULES = Units({"nJ": 1e-9, "µJ": 1e-6, "mJ": 1e-3, "J": 1})
WATTS = Units({"mW": 1e-3, "W": 1})
