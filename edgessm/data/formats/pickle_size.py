"""How much a pickle describes, found without loading it.

An unpickler allocates whatever a file claims, and a few references can stand for billions of
values. So the opcodes first run on a stack that holds only the size of each object.
"""

import pickletools
from dataclasses import dataclass
from pickle import UnpicklingError
from typing import IO, Any

from edgessm.data.limits import MAX_DEPTH, MAX_EXPANSION, most_unpacked_bytes

FILLING = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}
CALLING = {"REDUCE", "NEWOBJ", "NEWOBJ_EX", "OBJ", "INST"}


class OversizedPickle(UnpicklingError):
    """A pickle describes far more than it holds."""


@dataclass(slots=True)
class _Object:
    size: int = 1  # with every reference written out
    depth: int = 0
    literal: Any = None  # for a container, its first item's
    shared: bool = False


def check_pickle(stream: IO[bytes], file_bytes: int) -> None:
    """Read one pickle to its end, and raise if loading it would be out of proportion."""
    machine, most_bytes = _Machine(file_bytes), most_unpacked_bytes(file_bytes)
    for opcode, argument, _ in pickletools.genops(stream):
        try:
            machine.run(opcode, argument)
        except LookupError:
            raise UnpicklingError("it refers to an object that it does not hold") from None
        if machine.unfolded_bytes > most_bytes:
            raise OversizedPickle(f"it expands to more than {MAX_EXPANSION} times its size")


class _Machine:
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
            stack.append(_Object(1 + length, literal=argument))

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
        if whole.depth > MAX_DEPTH:
            raise OversizedPickle(f"it is nested more than {MAX_DEPTH} levels deep")
        if name in CALLING:  # encoding can double its argument, and bytearray(n) takes n bytes
            callee, argument = operands[0].literal, operands[-1].literal
            whole.size *= 2
            if str(callee).endswith("bytearray") and isinstance(argument, int):
                whole.size += max(argument, 0)
            self.unfolded_bytes += whole.size
        elif operands:
            whole.literal = operands[0].literal
        return whole
