import numpy as np
import torch

from edgessm.models.streaming import ModelSession
from tests.golden_cases import TOLERANCE, golden_case, relative_error


def assert_matches_golden(model, name, tolerance=TOLERANCE):
    for inputs, expected in golden_case(name)[1]:
        actual = ModelSession(model).run(**inputs)
        assert set(actual) == set(expected)
        for output in expected:
            assert relative_error(actual[output], expected[output]) < tolerance, output


def run_in_steps(model, inputs):
    session, count = ModelSession(model), len(next(iter(inputs.values())))
    rows = [session.run(**{k: v[at : at + 1] for k, v in inputs.items()}) for at in range(count)]
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def shaken(module):
    for parameter in module.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    return module.eval()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 * expected.abs().max())
