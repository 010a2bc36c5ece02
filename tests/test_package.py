"""The package's top-level names."""

import re
import sys
from pathlib import Path

import pytest

import edgessm


def test_dir_and_type_checkers_see_the_lazy_names():
    stub = Path(edgessm.__file__).with_suffix(".pyi").read_text()
    homes = {name: home for home, name in re.findall(r"from (\S+) import (\w+) as", stub)}
    assert homes == edgessm._HOMES | {"EdgessmError": "edgessm.errors"}
    assert set(homes) <= set(dir(edgessm))


@pytest.mark.parametrize("call", [edgessm.inspect, lambda model: edgessm.evaluate(model, "a.csv")])
def test_a_checkpoint_without_torch_asks_for_the_full_install(call, monkeypatch):
    for module in "edgessm.pipeline.load", "edgessm.models.streaming":
        monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(edgessm.EdgessmError, match="needs torch"):
        call("model.pt")
