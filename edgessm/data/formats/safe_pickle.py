"""Pickles as data. Nothing that a file names is imported or called."""

import io
import pickle
import re
from typing import Any

import numpy as np

from edgessm.data.formats.pickle_size import check_pickle
from edgessm.data.formats.source import Source


def load_data(source: Source) -> Any:
    check_pickle(io.BytesIO(source.content), len(source.content))
    return _DataUnpickler(io.BytesIO(source.content), encoding="latin-1").load()


class _NumberType:
    """Stands in for `numpy.dtype`, whose own unpickling trusts the file."""

    def __init__(self, code: str, *_flags: bool) -> None:
        if not (isinstance(code, str) and re.fullmatch(r"[fiub][1248]", code)):
            raise pickle.UnpicklingError("it holds NumPy values that are not plain numbers")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


def _number(kind: _NumberType, raw: bytes | str) -> int | float:
    return np.frombuffer(_bytes(raw), kind.dtype).item()


def _bytes(raw: bytes | str, _encoding: str = "latin-1") -> bytes:
    """Older protocols keep bytes as Latin-1 text."""
    return raw.encode("latin-1") if isinstance(raw, str) else raw


STAND_INS = {
    "numpy.dtype": _NumberType,
    "numpy.core.multiarray.scalar": _number,
    "numpy._core.multiarray.scalar": _number,
    "_codecs.encode": _bytes,
}


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_in: Any = STAND_INS.get(f"{module}.{name}")
        if stand_in is None:
            raise pickle.UnpicklingError(
                f"it needs {module}.{name}, and only lists, dicts, text and numbers are loaded"
            )
        return lambda *arguments: stand_in(*arguments)  # a file can set attributes on what it gets
