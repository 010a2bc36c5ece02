import pytest

import edgessm
from edgessm.data import simulate
from tests.engines import LOG, point_process


@pytest.fixture(scope="session")
def rotating_model():
    return point_process("mamba3", d_state=8, headdim=8)


@pytest.fixture(scope="session")
def guarded(tmp_path_factory, rotating_model):
    """A rotating model with the rollback policy inside."""
    path = tmp_path_factory.mktemp("bundles") / "guarded.edgessm"
    options = {"precision": "int8", "budget": None, "check_events": 200, "reset": "rollback"}
    return edgessm.convert(rotating_model, path, data=simulate(LOG, 6000, 1), **options).path
