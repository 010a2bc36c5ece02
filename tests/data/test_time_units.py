import pytest

import edgessm
from edgessm.errors import EdgessmError
from edgessm.models import saved
from edgessm.signature import Signature, Timing
from tests.engines import LOG, point_process

ON_BUNDLES = {
    "run": lambda bundle, log: edgessm.run(bundle, log),
    "live": lambda bundle, log: edgessm.run_live(bundle, log, "out.jsonl"),
    "eval": lambda bundle, log: edgessm.evaluate(bundle, log),
    "bench": lambda bundle, log: edgessm.bench(bundle, log),
    "drift": lambda bundle, log: edgessm.drift(bundle, log),
    "stress": lambda bundle, log: edgessm.stress(bundle, log),
}
ON_MODELS = {
    "eval": lambda model, log: edgessm.evaluate(model, log),
    "export": lambda model, log: edgessm.convert(model, data=log),
    "fine-tune": lambda model, log: edgessm.train(None, log, init=model),
    "tune": lambda model, log: edgessm.tune(model, data=log),
}


@pytest.fixture
def milliseconds(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda kind: write("time,type\n" + "".join(f"{at}000,{kind}\n" for at in range(1, 300)))


@pytest.mark.parametrize("command", ON_BUNDLES)
def test_no_command_runs_a_bundle_in_another_unit(command, int8_bundle, milliseconds):
    with pytest.raises(EdgessmError, match=r"another unit of time.*--time-scale"):
        ON_BUNDLES[command](int8_bundle, milliseconds("open"))


@pytest.mark.parametrize("command", ON_MODELS)
def test_no_command_runs_a_model_in_another_unit(command, milliseconds, tmp_path):
    signature = Signature(ids=LOG.ids, timing=Timing(typical_gap=0.9))
    saved.save(point_process(signature=signature), tmp_path / "model.pt")
    with pytest.raises(EdgessmError, match=r"another unit of time.*--time-scale"):
        ON_MODELS[command](tmp_path / "model.pt", milliseconds(1))
