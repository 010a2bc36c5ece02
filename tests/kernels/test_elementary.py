"""The elementary functions of each back end, against float64."""

import numpy as np
import pytest
from scipy import special

from edgessm.graph.node import apply
from tests.engines import assert_same_bits, engines_of, graph_of, paths_of

pytestmark = pytest.mark.every_path

WIDTH = 37
MAGNITUDES = np.geomspace(1e-12, 80, 4000)
SIGNED = np.concatenate([-MAGNITUDES, [0], MAGNITUDES])
# For each: its reference, arguments, and relative and absolute tolerance. Rounding x·log2(e) costs
# an exponential 6e-8·|x|. The sines are judged absolutely, as they cross zero.
FUNCTIONS = {
    "exp": (np.exp, SIGNED, 6e-6, 0),
    "expm1": (np.expm1, SIGNED, 6e-6, 0),
    "sigmoid": (special.expit, SIGNED, 6e-6, 0),
    "softplus": (lambda x: np.logaddexp(x, 0), np.append(SIGNED, [90, 1e4, 1e30]), 6e-6, 0),
    "tanh": (np.tanh, np.append(SIGNED, [-1e30, 1e30]), 1e-6, 0),
    "erf": (special.erf, np.append(SIGNED, [-1e30, 1e30]), 1e-6, 0),
    "log": (np.log, np.geomspace(1e-37, 1e38, 8000), 1e-6, 0),
    "log1p": (np.log1p, SIGNED[SIGNED > -1], 1e-6, 0),
    "sin": (np.sin, SIGNED * 1e4, 0, 1e-6),
    "cos": (np.cos, SIGNED * 1e4, 0, 1e-6),
    "round": (np.rint, np.arange(-40, 40) / 4, 0, 0),
    "floor": (np.floor, SIGNED, 0, 0),
}


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    graph = graph_of(lambda x: {f"{name}_x": apply(name, x) for name in FUNCTIONS}, WIDTH)
    return engines_of(graph, tmp_path_factory.mktemp("functions"))


def rows(values):
    return np.resize(values.astype(np.float32), (len(values) // WIDTH + 1, WIDTH))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_native_matches_float64(engines, name):
    reference, arguments, rtol, atol = FUNCTIONS[name]
    x = rows(arguments)
    actual = engines[0].session().run(x=x)[f"{name}_x"]
    np.testing.assert_allclose(actual, reference(x.astype(np.float64)), rtol=rtol, atol=atol)


@pytest.mark.parametrize("name", ["expm1", "log1p", "softplus"])
def test_onnx_forms_keep_small_values_and_do_not_overflow(engines, name):
    reference, arguments, rtol, _ = FUNCTIONS[name]
    x = rows(arguments)
    actual = engines[1].session().run(x=x)[f"{name}_x"]
    np.testing.assert_allclose(actual, reference(x.astype(np.float64)), rtol=rtol)


def test_tanh_saturates_at_exactly_one(engines):
    every_float = np.arange(*np.float32([7, 9]).view(np.int32), dtype=np.int32).view(np.float32)
    y = engines[0].session().run(x=rows(every_float))["tanh_x"].ravel()[: len(every_float)]
    assert y.max() == y[-1] == 1


def test_a_long_silence_decays_to_exactly_zero(engines):
    outputs = engines[0].session().run(x=rows(np.array([-89, -1e4, -3e38])))
    assert (outputs["exp_x"] == 0).all() and (outputs["expm1_x"] == -1).all()


def test_paths_agree_on_any_finite_argument(engines):
    bits = np.random.default_rng(0).integers(0, 2**32, 20_000, np.uint32).view(np.float32)
    x = rows(np.append(bits[np.isfinite(bits)], [0.0, -0.0]))
    first, *others = [engines[0].session().run(x=x) for _ in paths_of(engines[0])]
    for outputs in others:
        assert_same_bits(outputs, first)
