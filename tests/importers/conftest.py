import json

import pytest
import torch

from edgessm.importers.files import find_tensors, locate, read_payload
from tests.golden_cases import GOLDEN


@pytest.fixture
def golden_weights():
    return lambda name: find_tensors(read_payload(locate(GOLDEN / name).path))


@pytest.fixture
def save(tmp_path):
    """Write a checkpoint, and a config beside it if one is given."""

    def write(payload, config=None):
        torch.save(payload, tmp_path / "model.pt")
        if config is not None:
            (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path / "model.pt"

    return write


@pytest.fixture
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
