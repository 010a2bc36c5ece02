import math

import numpy as np
import pytest

from edgessm.bundle.formats import StateFormat, WindowFormat
from edgessm.graph import GraphSlot
from edgessm.graph import node as ops
from edgessm.graph.interpreter import Interpreter
from edgessm.quant.state import pack, state_codec, unpack, window_codec
from tests.engines import graph_of, interpret

SHAPES = [(), (2,), (7,), (2, 5), (3, 5), (3, 4), (4, 16), (3, 2, 5), (3, 5, 3), (2, 1, 3)]


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_codes_come_back_from_the_fewest_whole_bytes(bits, shape):
    size, random = math.prod(shape), np.random.default_rng(0)
    for codes in (random.integers(2**bits, size=shape), np.full(shape, 2**bits - 1)):
        planes = pack(ops.const(codes + random.uniform(-0.45, 0.45, shape)), bits)
        stored = b"".join(GraphSlot("", "", x.arg, "uint8").to_bytes(x.arg) for x in planes)
        assert len(stored) == math.ceil(size * bits / 8)
        rows = np.frombuffer(stored, np.uint8).reshape(len(planes), *planes[0].shape)
        assert np.array_equal(unpack([*map(ops.const, rows)], bits, shape).arg, codes)


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("shape", [(7,), (3, 5), (4, 16), (3, 2, 5)], ids=str)
def test_a_state_takes_its_codes_and_scales_and_is_within_a_step(bits, shape):
    size, axis = math.prod(shape), -min(len(shape), 2)
    codec = state_codec(
        GraphSlot("h", "recurrent", np.zeros(shape, "f")), StateFormat(bits, "nearest")
    )
    channels = size // shape[axis]
    assert sum(slot.nbytes for slot in codec.slots) == math.ceil(size * bits / 8) + 2 * channels

    def step(x):
        return {"before": codec.decoded} | codec.encode(ops.reshape(x, shape))

    magnitudes = 10.0 ** np.arange(-15, 16)[:, None]
    x = np.random.default_rng(0).permutation(magnitudes * np.sin(np.arange(1, size + 1)))
    decoded = interpret(graph_of(step, size, codec.slots), x=x)["before"][1:]
    x = x[:-1].reshape(decoded.shape)
    half_steps = np.abs(x).max(axis, keepdims=True) / (2**bits - 2)
    assert (np.abs(decoded - x) <= 1.08 * half_steps).all()  # a fresh scale has 6% of headroom


def test_an_8_bit_window_rounds_each_value_once():
    codec = window_codec(GraphSlot("past", "window", np.zeros((5, 9), "f")), WindowFormat(8))

    def step(x):
        shifted = ops.concat([ops.take(codec.decoded, -2, 1, None), x], -2)
        return {"past": codec.decoded} | codec.encode(shifted)

    interpreter, random = Interpreter(graph_of(step, 9, codec.slots)), np.random.default_rng(0)
    x = random.normal(size=(300, 9)) * 10 ** random.uniform(-6, 6, (300, 1))
    past = np.stack([interpreter.call("step", {"x": row})["past"] for row in x])
    assert np.array_equal(past[5:, 0], past[1:-4, -1])
    assert (np.abs(past[1:, -1] - x[:-1]) <= np.abs(x[:-1]).max(1, keepdims=True) / 252).all()
