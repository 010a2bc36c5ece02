"""What a manifest of format 1 said in prose, or left to names, is the same as a record."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from edgessm.bundle import open_bundle
from edgessm.bundle.formats import AngleFormat, MatrixFormat, StateFormat, WindowFormat
from edgessm.bundle.migration import from_format_1
from edgessm.errors import BundleError
from edgessm.live.evidence.store import digests

PROSE = {
    "float32 weights": MatrixFormat(),
    "4-bit weights, 16-bit inputs": MatrixFormat(4, 16),
    "float32 state": StateFormat(),
    "8-bit state, nearest": StateFormat(8, "nearest"),
    "4-bit state, stochastic every 8 events": StateFormat(4, "stochastic", 8),
    "float32 window": WindowFormat(),
    "bfloat16 window": WindowFormat(16),
    "8-bit window": WindowFormat(8),
    "float32 angle": AngleFormat(),
    "float32 angle, unwrapped": AngleFormat(form="unwrapped"),
    "4-bit angle, accumulated": AngleFormat(4),
    "16-bit angle, stored": AngleFormat(16, "stored"),
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-1")
    shutil.unpack_archive(Path(__file__).parent / "format-1.tar.xz", folder)
    return folder / "model.edgessm"


def migrated(bundle, **changes):
    fields = json.loads((bundle / "manifest.json").read_text())
    del fields["manifest_sha256"]
    return from_format_1(fields | changes)


def test_the_stored_bundle_gets_its_task_and_roles(bundle):
    manifest = open_bundle(bundle)
    meaning = manifest.meaning
    assert (manifest.format_version, meaning.task) == (1, "point-process")
    assert meaning.causal_intensity and meaning.roles["time_pred"] == "next_gap"
    assert manifest.formats["type_head"] == MatrixFormat(8, 8)


def test_its_checksum_is_still_verified(bundle, tmp_path):
    edited = shutil.copytree(bundle, tmp_path / "edited") / "manifest.json"
    edited.write_text(edited.read_text().replace("8-bit weights", "4-bit weights"))
    with pytest.raises(BundleError, match="was edited"):
        open_bundle(edited.parent)


def test_every_format_in_prose_becomes_its_record(bundle):
    assert migrated(bundle, formats={text: text for text in PROSE}).formats == PROSE


@pytest.mark.parametrize(
    ("facts", "exempt"),
    [
        ({}, []),
        ({"window": 4, "hop": 4}, ["ready"]),
        ({"family": "hybrid"}, ["attended", "span", "risk"]),
        ({"policy": {"kind": "periodic"}}, ["action", "reason", "layers"]),
    ],
)
def test_only_what_the_export_added_is_exempt(bundle, facts, exempt):
    names = ["y", "ready", "restarted", "attended", "span", "risk", "action", "reason", "layers"]
    manifest = migrated(bundle, outputs={"step": dict.fromkeys(names, ())}, **facts)
    assert manifest.meaning.predictions(names) == [name for name in names if name not in exempt]


@pytest.mark.parametrize(("family", "causal"), [("mhp", False), ("amhp", False), ("s2p2", True)])
def test_the_released_hawkes_models_have_no_causal_intensity(bundle, family, causal):
    manifest = migrated(bundle, family=family, outputs={"step": {"intensity": [5]}})
    assert manifest.meaning.causal_intensity == causal


def test_its_evidence_keeps_the_digests_that_were_stored(bundle):
    manifest, y = migrated(bundle), np.ones((3, 2), np.float32)
    assert (digests({"y": y, "layers": 2 * y}, manifest) == digests({"y": y}, manifest)).all()


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("backbone.layers.12.mixer.scan.h[1].codes", ("backbone.layers", 12)),
        ("0.blocks.3.past", ("", 0)),
        ("conv1.window.past.1", None),
        ("(events)", None),
    ],
)
def test_the_layer_of_a_field_is_read_from_its_name(bundle, name, layer):
    slot = {"name": name, "role": "recurrent", "shape": [4]}
    field = slot | {"storage": "uint8", "offset_bytes": 0, "size_bytes": 4}
    manifest = migrated(bundle, state=[field], slots=[slot])
    assert manifest.state[0].layer == manifest.slots[0].layer == layer
