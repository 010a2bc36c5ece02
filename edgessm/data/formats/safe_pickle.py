"""Pickles as data. Nothing that a file names is imported or called.

An unpickler allocates whatever a file claims, and a few references can stand for billions of
values. So the opcodes first run on a stack that holds only the size of each object.
"""

import io
import pickle
import pickletools
import re
from dataclasses import dataclass
from pickle import UnpicklingError
from typing import IO, Any

import numpy as np

from edgessm.data.formats.source import MAX_DEPTH, MAX_EXPANSION, SourceFile, max_unpacked_bytes

FILLING = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}
CALLING = {"REDUCE", "NEWOBJ", "NEWOBJ_EX", "OBJ", "INST"}
MAX_COUNT = 2**64
# A tensor may be a view of any shape over one stored value. For each of its elements, a copy
# takes at most the first of these, and a loop over it makes an object of about the second.
COPIED_BYTES, ITERATED_BYTES = 8, 256
REBUILDERS = ("torch._utils ", "torch.nn.parameter ")  # these take a tensor whole


class OversizedPickle(UnpicklingError):
    """A pickle describes far more than it holds."""


def load_data(source: SourceFile) -> Any:
    check_pickle(io.BytesIO(source.content), len(source.content))
    return _DataUnpickler(io.BytesIO(source.content), encoding="latin-1").load()


def check_pickle(stream: IO[bytes], file_bytes: int) -> None:
    """Read one pickle to its end, and raise if loading it would be out of proportion."""
    machine, max_bytes = _SizeMachine(file_bytes), max_unpacked_bytes(file_bytes)
    for opcode, argument, _ in pickletools.genops(stream):
        try:
            machine.run(opcode, argument)
        except LookupError:
            raise UnpicklingError("it refers to an object that it does not hold") from None
        if machine.unfolded_bytes > max_bytes:
            raise OversizedPickle(f"it expands to more than {MAX_EXPANSION} times its size")


@dataclass(slots=True)
class _Object:
    size: int = 1  # with every reference written out
    depth: int = 0
    literal: Any = None  # for a container, its first item's
    shared: bool = False
    shape_count: int = 0  # the product of the first run of integers in it, as in a tensor's shape
    elements: int = 0  # of the tensors in it
    is_dict: bool = False
    is_tensor: bool = False


class _SizeMachine:
    def __init__(self, file_bytes: int) -> None:
        self.unfolded_bytes = 0  # what references and calls add to the file's own bytes
        self._file_bytes = file_bytes
        self._stack: list[_Object] = []
        self._marks: list[int] = []
        self._memo: dict[int, _Object] = {}

    def run(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        name, stack = opcode.name, self._stack
        if name.endswith("GET") or name == "DUP":
            stack.append(stack[-1] if argument is None else self._memo[argument])
            stack[-1].shared = True
            self.unfolded_bytes += stack[-1].size
        elif name.endswith("PUT") or name == "MEMOIZE":
            if (argument or 0) > self._file_bytes:
                raise OversizedPickle("it claims more objects than it has bytes")
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif name == "MARK":
            self._marks.append(len(stack))
        elif opcode.stack_before:
            operands = self._pop(opcode.stack_before)
            if opcode.stack_after:
                stack.append(self._combine(name, operands))
        elif opcode.stack_after:
            length = len(argument) if isinstance(argument, str | bytes | bytearray) else 0
            stack.append(_Object(1 + length, literal=argument, is_dict=name == "EMPTY_DICT"))

    def _pop(self, wanted: list[pickletools.StackObject]) -> list[_Object]:
        start = len(self._stack) - len(wanted)
        if pickletools.markobject in wanted:
            start = self._marks.pop() - wanted.index(pickletools.markobject)
        operands, self._stack[start:] = self._stack[start:], []
        return operands

    def _combine(self, name: str, operands: list[_Object]) -> _Object:
        whole = operands.pop(0) if name in FILLING else _Object()
        if whole.shared:
            raise OversizedPickle("it holds an object that contains itself")
        for part in operands:
            whole.size += part.size
            whole.depth = max(whole.depth, part.depth + 1)
            whole.elements += part.elements
        if whole.depth > MAX_DEPTH:
            raise OversizedPickle(f"it is nested more than {MAX_DEPTH} levels deep")
        if name in CALLING or name == "BUILD":
            self._count_tensors(name, whole, operands)
        elif name != "BINPERSID" and not whole.is_dict:
            whole.shape_count = _shape_count(whole.shape_count, operands)
        if name in CALLING:  # encoding can double its argument, and bytearray(n) takes n bytes
            callee, argument = operands[0].literal, operands[-1].literal
            whole.size *= 2
            if str(callee).endswith("bytearray") and isinstance(argument, int):
                whole.size += max(argument, 0)
            self.unfolded_bytes += whole.size
        elif operands:
            whole.literal = operands[0].literal
        return whole

    def _count_tensors(self, name: str, result: _Object, operands: list[_Object]) -> None:
        """Charge a call for the tensor that it makes, and for those that it copies or iterates."""
        if not operands:
            return
        callee, given = str(operands[0].literal), operands[-1]
        if callee == "torch._tensor _rebuild_from_type_v2":  # which calls its first argument
            callee = str(given.literal)
        if name == "BUILD":
            makes_tensor, takes_whole = result.is_tensor, given.is_dict
        else:
            makes_tensor, takes_whole = callee.startswith("torch"), callee.startswith(REBUILDERS)
        if callee == "torch Size":
            result.shape_count = given.shape_count
        elif makes_tensor:
            result.is_tensor, result.elements = True, result.elements + given.shape_count
            self.unfolded_bytes += COPIED_BYTES * result.elements
        if given.is_tensor or not takes_whole:
            self.unfolded_bytes += ITERATED_BYTES * given.elements


def _shape_count(so_far: int, items: list[_Object]) -> int:
    if not all(type(item.literal) is int and not item.depth for item in items):
        return so_far or next((item.shape_count for item in items if item.shape_count), 0)
    for item in items:
        so_far = min((so_far or 1) * max(item.literal, 1), MAX_COUNT)
    return so_far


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
