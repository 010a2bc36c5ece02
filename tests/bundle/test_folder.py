import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import edgessm
from edgessm.bundle import drafting, open_bundle, write_manifest
from edgessm.errors import BundleError, EdgessmError
from tests.engines import assert_same_bits


@pytest.fixture
def bundle(int8_bundle, tmp_path):
    return shutil.copytree(int8_bundle, tmp_path / "copy.edgessm")


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_damage_to_any_file_is_named(bundle):
    for name, whole in contents(bundle).items():
        for damaged in (whole[: len(whole) // 2], whole.replace(whole[20:21], b"\x07")):
            (bundle / name).write_bytes(damaged)
            with pytest.raises(BundleError, match=f"{name.name}.*(changed|damaged)"):
                edgessm.load(bundle)
        (bundle / name).unlink()
        with pytest.raises(BundleError, match=name.name):
            edgessm.load(bundle)
        (bundle / name).write_bytes(whole)


@pytest.mark.parametrize(
    ("change", "cause"), [({"format_version": 99}, "Upgrade"), ({"state": []}, "edited")]
)
def test_a_changed_manifest_is_refused(bundle, change, cause):
    manifest = bundle / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(BundleError, match=cause):
        edgessm.load(bundle)


def test_no_back_end_stands_in_for_another(bundle):
    with pytest.raises(EdgessmError, match="no back end 'abacus'"):
        edgessm.load(bundle, "abacus")


def test_a_bundle_from_another_machine_builds_its_library_once(bundle, tmp_path, monkeypatch):
    expected = edgessm.load(bundle).session().step(type=1, time=0)
    manifest = open_bundle(bundle)
    shutil.rmtree(bundle / "lib")
    write_manifest(bundle, manifest)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert_same_bits(edgessm.load(bundle).session().step(type=1, time=0), expected)
    monkeypatch.setenv("CC", "false")
    assert_same_bits(edgessm.load(bundle).session().step(type=1, time=0), expected)


def test_a_failed_export_leaves_the_earlier_bundle(bundle):
    before = contents(bundle.parent)
    with pytest.raises(KeyboardInterrupt), drafting(bundle) as draft:
        (draft / "step.onnx").write_text("half")
        raise KeyboardInterrupt
    assert contents(bundle.parent) == before


def test_the_next_export_clears_a_killed_ones_draft_but_not_a_running_ones(bundle):
    manifest, beside = open_bundle(bundle), bundle.with_name("other")
    killed = "import os, sys; from edgessm.bundle import drafting\n"
    killed += "with drafting(sys.argv[1]): os._exit(9)"
    subprocess.run([sys.executable, "-c", killed, bundle])
    (left,) = bundle.parent.glob(".*")
    with drafting(beside) as running:
        assert not left.exists()
        with drafting(bundle) as draft:
            write_manifest(draft, manifest)
        write_manifest(running, manifest)
    assert set(bundle.parent.iterdir()) == {bundle, beside}


def test_replacing_a_bundle_keeps_what_the_user_put_in_it(bundle):
    (bundle / "c/main.c").write_text("mine")
    manifest = open_bundle(bundle)
    with drafting(bundle) as draft:
        write_manifest(draft, manifest)
    assert {str(name) for name in contents(bundle)} == {"manifest.json", "c/main.c"}
    assert list(bundle.parent.iterdir()) == [bundle]


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_only_a_bundle_is_replaced(tmp_path, name):
    (tmp_path / name).write_text('{"name": "my web app"}')
    for destination in (tmp_path, tmp_path / name):
        with pytest.raises(BundleError, match="not a bundle"), drafting(destination):
            pass
    assert list(contents(tmp_path).values()) == [b'{"name": "my web app"}']


@pytest.mark.parametrize(
    ("name", "cause"),
    [("../file/below", "below cannot be written"), ("../loop", "not a bundle"), (".", "current")],
)
def test_an_unusable_destination_is_named(tmp_path, monkeypatch, name, cause):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    with pytest.raises(BundleError, match=cause), drafting(Path(name)):
        pass


def test_a_read_only_bundle_is_not_replaced(bundle, monkeypatch):
    monkeypatch.setattr("os.access", lambda *_: False)  # modes do not bind the superuser
    with pytest.raises(BundleError, match="read-only"), drafting(bundle):
        pass


def test_a_bundle_is_never_taken_for_a_checkpoint(bundle):
    with pytest.raises(EdgessmError, match="this is a bundle"):
        edgessm.convert(bundle)
    (bundle / "manifest.json").unlink()
    with pytest.raises(BundleError, match=r"no manifest\.json"):
        edgessm.inspect(bundle)
