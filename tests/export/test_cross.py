"""`export --target`. The libraries that it ships run under emulation, on an Arm glibc."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import edgessm
from edgessm.bundle import open_bundle
from edgessm.bundle.manifest import TWIN
from edgessm.errors import ExportError
from edgessm.targets.board import find_target
from edgessm.targets.compiler import find_compiler, library_name
from tests.engines import point_process
from tests.export.test_other_cpus import REPLAY, replay_here

pytestmark = pytest.mark.every_path

ORIN = find_target("jetson-orin")
ARM_ROOTS = [Path("/usr/aarch64-linux-gnu"), Path("/")]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("cross") / "model"
    options = {"precision": "int8", "budget": None, "check_events": 200}
    return edgessm.convert(point_process(), path, target="jetson-orin-nano", **options).path


def test_it_is_checked_here_and_asks_only_for_an_old_glibc(bundle):
    assert open_bundle(bundle).target == "jetson-orin"
    assert open_bundle(bundle).check.results
    for folder in (bundle, bundle / TWIN):
        manifest = open_bundle(folder)
        assert {library_name(manifest), library_name(manifest, ORIN)} <= manifest.sha256.keys()
        library = (folder / library_name(manifest, ORIN)).read_bytes()
        assert set(re.findall(rb"GLIBC_[\d.]+", library)) == {b"GLIBC_2.17"}


@pytest.mark.parametrize("part", ["", TWIN])
def test_the_shipped_library_gives_the_same_bits(part, bundle, tmp_path):
    roots = [root for root in ARM_ROOTS if (root / "lib/ld-linux-aarch64.so.1").exists()]
    if not (roots and shutil.which("qemu-aarch64")):
        pytest.skip("qemu-aarch64 or glibc for aarch64 is not installed")
    folder, program = bundle / part, tmp_path / "replay"
    library = folder / library_name(open_bundle(folder), ORIN)
    (tmp_path / "replay.c").write_text(REPLAY)
    sources = ["-I", folder / "c", tmp_path / "replay.c", library, f"-Wl,-rpath,{library.parent}"]
    subprocess.run([*find_compiler(ORIN), "-O2", *sources, "-o", program], check=True)

    given, expected = replay_here(folder)
    # Like Orin's cores, the first has the dot-product instructions. Like Xavier's, the second not.
    for processor, path in {"cortex-a76": "neon_dot", "cortex-a57": "neon"}.items():
        command = ["qemu-aarch64", "-L", roots[0], "-cpu", processor, program]
        assert subprocess.check_output(command, input=given) == f"{path}\n".encode() + expected


def test_an_unknown_target_is_refused_before_any_work(tmp_path):
    with pytest.raises(ExportError, match="no target 'toaster'"):
        edgessm.convert(tmp_path / "absent.pt", tmp_path / "model", target="toaster")
    assert not list(tmp_path.iterdir())
