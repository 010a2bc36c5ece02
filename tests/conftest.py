import os
import platform
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tests run in parallel processes

COMPILER = os.environ.get("CC", "cc")
VECTOR_PATH = {"x86_64": "avx2", "aarch64": "neon"}.get(platform.machine(), "plain")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Compiling takes most of the time, so only tests marked `every_path` build every CPU path."""
    every_path = item.get_closest_marker("every_path")
    os.environ["CC"] = COMPILER if every_path else f"{COMPILER} -DEDGESSM_PATH={VECTOR_PATH}"


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets beside the checkout."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def int8_bundle(tmp_path_factory):
    """A small point process with named types. Tests must not change it."""
    import edgessm
    from edgessm.signature import Ids, Signature, Timing
    from tests.engines import point_process

    ids = Ids(name="type", count=5, labels=("open", "read", "write", "close"), unknown=4)
    model = point_process(signature=Signature(ids=ids, timing=Timing(unit="s")), d_model=24)
    path = tmp_path_factory.mktemp("bundles") / "log.edgessm"
    with patch.dict(os.environ, CC=COMPILER):
        return edgessm.convert(model, path, precision="int8", budget=None, check_events=500).path


@pytest.fixture(scope="session")
def rotating_model():
    from tests.engines import point_process

    return point_process("mamba3", d_state=8, headdim=8)


@pytest.fixture(scope="session")
def guarded(tmp_path_factory, rotating_model):
    """A rotating model with the rollback policy inside."""
    import edgessm
    from edgessm.data import simulate
    from tests.engines import LOG

    path = tmp_path_factory.mktemp("bundles") / "guarded.edgessm"
    options = {"precision": "int8", "budget": None, "check_events": 200, "reset": "rollback"}
    with patch.dict(os.environ, CC=COMPILER):
        return edgessm.convert(rotating_model, path, data=simulate(LOG, 6000, 1), **options).path
