"""What edgessm stores, damaged. A reader may accept or refuse it, and may do nothing else."""

import json
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import edgessm
from edgessm.bundle import folder
from edgessm.errors import BundleError, CheckpointError, EdgessmError
from edgessm.harness.inspect import print_inspection
from edgessm.importers import load_model
from edgessm.models import saved
from edgessm.targets.compiler import C_FLAGS
from edgessm.targets.meters.sensors import parse_rails
from tests.engines import point_process
from tests.golden_cases import GOLDEN
from tests.limits.damage import with_a_value_changed, with_bytes_changed, with_cells_changed


@pytest.fixture
def bundle(int8_bundle, tmp_path):
    return shutil.copytree(int8_bundle, tmp_path / "copy.edgessm")


def test_a_damaged_manifest_is_refused_or_means_the_same(bundle):
    whole = edgessm.inspect(bundle)
    for content in with_bytes_changed((bundle / "manifest.json").read_bytes(), 200):
        (bundle / "manifest.json").write_bytes(content)
        with suppress(BundleError):
            assert edgessm.inspect(bundle) == whole


def test_a_manifest_with_odd_values_and_a_right_checksum(bundle):
    fields = folder.read_fields(bundle)
    del fields["manifest_sha256"]
    fields["sha256"] = dict([fields["sha256"].popitem()])
    for changed in with_a_value_changed(fields, 200):
        changed["manifest_sha256"] = folder._digest_of_fields(changed)
        (bundle / "manifest.json").write_text(json.dumps(changed))
        with suppress(BundleError):
            print_inspection(edgessm.inspect(bundle))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda fields: fields["sha256"].update({"../elsewhere": ""}), "outside the bundle"),
        (lambda fields: fields["state"][-1].update(size_bytes=10**12), "state is over 1 GiB"),
        (lambda fields: fields["state"][0].update(shape=[10**12]), "does not fit its place"),
        (lambda fields: fields["outputs"]["step"].update(surprise=[10**12]), "16,777,216 values"),
        (lambda fields: fields["signature"]["ids"].update(count=10**12), "16,777,216 values"),
        (lambda fields: fields.update(family=" " * 2**26), "over 64 MiB"),
    ],
)
def test_a_manifest_that_claims_too_much_is_refused(bundle, change, cause):
    fields = folder.read_fields(bundle)
    del fields["manifest_sha256"]
    change(fields)
    fields["manifest_sha256"] = folder._digest_of_fields(fields)
    (bundle / "manifest.json").write_text(json.dumps(fields))
    with pytest.raises(BundleError, match=cause):
        edgessm.load(bundle)


@pytest.mark.parametrize("path", [None, 3, b"log.edgessm"])
def test_only_a_path_is_loaded(path):
    with pytest.raises(BundleError, match="path of a bundle"):
        edgessm.load(path)


def test_inspecting_a_bundle_loads_none_of_its_code(bundle, monkeypatch):
    monkeypatch.setattr("cffi.FFI.dlopen", lambda *_: pytest.fail("a library was loaded"))
    monkeypatch.setattr("subprocess.Popen", lambda *_, **__: pytest.fail("a program was run"))
    print_inspection(edgessm.inspect(bundle))
    with pytest.raises(pytest.fail.Exception, match="library"):
        edgessm.load(bundle)


def test_a_damaged_session_is_refused(int8_bundle):
    engine = edgessm.load(int8_bundle)
    session = engine.session()
    session.run(type=[0, 1, 2], gap=[1.0, 2.0, 3.0])
    for content in set(with_bytes_changed(session.save(), 2000)) - {session.save()}:
        with pytest.raises(BundleError):
            engine.session(content)


@pytest.mark.skipif(not shutil.which("cc"), reason="the sanitizers need a system compiler")
def test_the_c_loaders_under_sanitizers(int8_bundle, tmp_path):
    project = int8_bundle / "c"
    sources = [Path(__file__).with_name("loader.c"), *project.glob("src/*.c")]
    flags = [*C_FLAGS, "-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    command = ["cc", *flags, "-iquote", project, *sources, "-lm", "-o", tmp_path / "loader"]
    subprocess.run(command, check=True)
    printed = subprocess.check_output([tmp_path / "loader", project / "weights.bin"], text=True)
    assert printed == "2000 of 2000\n"


def test_a_damaged_live_state(int8_bundle, tmp_path):
    log, state, output = (tmp_path / name for name in ("log.csv", "state", "out.jsonl"))
    log.write_text("sequence,time,type\n" + "".join(f"{n % 9},{n},open\n" for n in range(50)))
    edgessm.run_live(int8_bundle, log, output, state=state)
    with log.open("a") as file:
        file.writelines(f"{n % 9},{n},read\n" for n in range(50, 59))
    whole, rows, resumed = state.read_bytes(), output.read_bytes(), 0
    for content in [*with_bytes_changed(whole, 15), *with_cells_changed(whole, state, 60), whole]:
        state.write_bytes(content)
        output.write_bytes(rows)
        with suppress(EdgessmError):
            resumed += edgessm.run_live(int8_bundle, log, output, state=state).events == 9
    assert resumed


@pytest.fixture
def model_file(tmp_path):
    saved.save(point_process(d_model=4, n_layers=1), tmp_path / "model.pt")
    return tmp_path / "model.pt"


def test_a_damaged_model_is_refused_or_has_the_same_weights(model_file):
    weights = load_model(model_file).model.state_dict()
    for content in with_bytes_changed(model_file.read_bytes(), 100):
        model_file.write_bytes(content)
        with suppress(CheckpointError):
            loaded = load_model(model_file).model.state_dict()
            torch.testing.assert_close(loaded, weights, rtol=0, atol=0)


def test_a_weight_that_the_archive_calls_a_folder_is_refused(model_file):
    content = bytearray(model_file.read_bytes())
    content[content.rindex(b"archive/data/1") - 8] |= 0x10  # its attributes in the index
    model_file.write_bytes(content)
    with pytest.raises(CheckpointError, match="changed since it was saved"):
        load_model(model_file)


def test_a_model_with_odd_values(model_file):
    for payload in with_a_value_changed(torch.load(model_file), 150):
        torch.save(payload, model_file)
        with suppress(CheckpointError):
            load_model(model_file)


@pytest.mark.parametrize("name", ["mamba2_hf", "mamba3_mimo", "tides_options", "s2p2"])
def test_a_config_with_odd_values(name, tmp_path):
    config = json.loads((GOLDEN / name / "config.json").read_text())
    for changed in with_a_value_changed(config, 15):
        (tmp_path / "config.json").write_text(json.dumps(changed))
        with suppress(CheckpointError):
            load_model(GOLDEN / name, {"config": tmp_path / "config.json"})


@given(
    st.lists(st.sampled_from(["VDD_IN", " ", "5", "mW", "/", "-", "٥"]) | st.text()).map("".join)
)
@example(f"VDD_IN {'9' * 5000}/1")
def test_any_line_of_tegrastats_gives_plausible_watts(line):
    assert all(0 <= watts < 1e6 for watts in parse_rails(line).values())
