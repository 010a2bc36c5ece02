"""A step graph: entry points over shared weights and one table of state slots."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from edgessm.graph.node import Node, concat, leaf, origin, rebuilt, take
from edgessm.graph.semantics import Shape, round_bfloat16
from edgessm.meaning import Meaning
from edgessm.signature import Signature

Storage = Literal["float32", "bfloat16", "uint8", "int32"]
STORAGE_BYTES = {"float32": 4, "int32": 4, "bfloat16": 2, "uint8": 1, "int8": 1}


@dataclass(frozen=True, eq=False)
class Slot:
    """A tensor that one stream keeps between events.

    It reads as float32, unless stored as int32. Writing rounds to the nearest stored value,
    ties to even; a value written to a uint8 slot must round into range.
    """

    name: str
    role: str
    initial: np.ndarray
    storage: Storage = "float32"
    frame: str | None = None  # the phase that this state's pairs of rows are turned by

    @property
    def nbytes(self) -> int:
        return self.initial.size * STORAGE_BYTES[self.storage]

    def read(self) -> Node:
        dtype: Literal["int32", "float32"] = "int32" if self.storage == "int32" else "float32"
        return leaf("slot", self.name, self.initial.shape, dtype)

    def shifted(self, rows: Node, axis: int) -> tuple[Node, Node]:
        """For a window: its rows followed by the new `rows`, and what to write to it."""
        joined = concat([self.read(), rows], axis)
        return joined, take(joined, axis, rows.extent(axis), None)

    def stored(self, value: np.ndarray) -> np.ndarray:
        """What reading gives after `value` is written."""
        if self.storage == "int32":
            return value.astype(np.int32)
        value = value.astype(np.float32)
        if self.storage == "bfloat16":
            return round_bfloat16(value)
        return np.rint(value) if self.storage == "uint8" else value

    def to_bytes(self, value: np.ndarray) -> bytes:
        value = self.stored(value)
        if self.storage == "bfloat16":
            return (value.view(np.uint32) >> 16).astype("<u2").tobytes()
        return value.astype(self.storage).tobytes()


@dataclass(frozen=True)
class Entry:
    """A function of one event. Every read of a slot sees its value from before the call."""

    inputs: dict[str, Node]
    outputs: dict[str, Node]
    output_shapes: dict[str, Shape]  # as the user sees them
    writes: dict[str, Node]

    def nodes(self) -> list[Node]:
        return in_order([*self.outputs.values(), *self.writes.values()])

    def rings(self) -> set[str]:
        """The slots of which this entry overwrites a single row."""
        return {name for name, node in self.writes.items() if node.op == "with_row"}

    def counters(self) -> set[str]:
        """The slots of one number whose next value depends on nothing but that number."""

        def is_counter(name: str, write: Node) -> bool:
            leaves = (x for x in in_order([write]) if x.op in ("input", "slot"))
            return all((x.op, x.arg) == ("slot", name) for x in leaves)

        return {name for name, x in self.writes.items() if not x.shape and is_counter(name, x)}

    def unmarked(self) -> "Entry":
        return self.rewrite(lambda node: node.inputs[0] if node.op == "mark" else node)

    def rewrite(self, rule: Callable[[Node], Node] = lambda node: node) -> "Entry":
        """Replace each node, inputs first, by `rule(node)`. Equal nodes become one."""
        new: dict[Node, Node] = {}
        known: dict[Hashable, Node] = {}
        for old in self.nodes():
            inputs = tuple(new[node] for node in old.inputs)
            key = (old.op, inputs, old.shape, old.dtype, old.arg_key)
            if key not in known:
                with origin(old.origin):
                    known[key] = rule(old if inputs == old.inputs else rebuilt(old, inputs))
            new[old] = known[key]
        return replace(
            self,
            outputs={name: new[node] for name, node in self.outputs.items()},
            writes={name: new[node] for name, node in self.writes.items()},
        )


@dataclass(frozen=True)
class Graph:
    """A model as an engine runs it. `step` is always an entry; `peek` writes nothing."""

    signature: Signature
    slots: dict[str, Slot]
    entries: dict[str, Entry]
    # Where slots were rewritten: the original ones, and an entry that decodes their values.
    originals: dict[str, Slot] = field(default_factory=dict)
    view: Entry | None = None
    meaning: Meaning = field(default_factory=Meaning)


def in_order(roots: Sequence[Node], within: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """The nodes that `roots` depend on, each after its inputs. The search stays `within`."""
    done: dict[Node, None] = {}
    pending: list[tuple[Node | None, Iterable[Node]]] = [(None, iter(roots))]
    while pending:  # not recursive: a deep model would pass Python's limit
        node, inputs = pending[-1]
        unseen = next((x for x in inputs if x not in done and within(x)), None)
        if unseen is not None:
            pending.append((unseen, iter(unseen.inputs)))
            continue
        pending.pop()
        if node is not None:
            done[node] = None
    return list(done)
