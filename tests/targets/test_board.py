"""Boards are identified from mock /etc and /proc trees."""

import pytest

from edgessm.errors import ExportError
from edgessm.targets.board import Board, find_target, identify_board


def mock_root(root, l4t=None, chip=None, model=None, tree="proc/device-tree"):
    (root / "etc").mkdir()
    (root / tree).mkdir(parents=True)
    if l4t:
        major, revision = l4t.split(".", 1)
        line = f"# R{major} (release), REVISION: {revision}, GCID: 1, BOARD: generic, EABI: aarch64"
        (root / "etc/nv_tegra_release").write_text(f"{line}\n# KERNEL_VARIANT: oot\n")
    if chip:
        (root / tree / "compatible").write_text(f"nvidia,p3768-0000+p3767-0005\0{chip}\0")
        (root / tree / "model").write_text(f"{model}\0")
    return root


@pytest.mark.parametrize(
    ("l4t", "chip", "target", "jetpack"),
    [
        ("36.4.3", "nvidia,tegra234", "jetson-orin", "6.1 or 6.2"),
        ("36.5.0", "nvidia,tegra234", "jetson-orin", "6.1 or 6.2"),
        ("36.3.0", "nvidia,tegra234", "jetson-orin", "6.0"),
        ("35.4.1", "nvidia,tegra194", "jetson-xavier", "5"),
        ("38.2.0", "nvidia,tegra264", "jetson-thor", "7"),
        ("39.2.0", "nvidia,tegra234", "jetson-orin", "7"),
        ("32.7.1", "nvidia,tegra210", "aarch64", "4"),
        ("45.1.0", "nvidia,tegra300", "aarch64", None),
        (None, "brcm,bcm2712", "aarch64", None),
    ],
)
def test_boards(l4t, chip, target, jetpack, tmp_path):
    board = identify_board(mock_root(tmp_path, l4t, chip, "A Kit"), "aarch64")
    assert board == Board("aarch64", target, "A Kit", l4t, jetpack)


def test_a_container_that_hides_the_release_and_the_tree_in_proc(tmp_path):
    root = mock_root(tmp_path, None, "nvidia,tegra234", "Orin", "sys/firmware/devicetree/base")
    assert identify_board(root, "aarch64") == Board("aarch64", "jetson-orin", "Orin")


@pytest.mark.parametrize(("machine", "target"), [("x86_64", "x86-64"), ("riscv64", None)])
def test_machines_with_no_device_tree(machine, target, tmp_path):
    (mock_root(tmp_path) / "etc/nv_tegra_release").write_bytes(b"\xff R3")
    assert identify_board(tmp_path, machine) == Board(machine, target)


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("jetson-orin-nano", "jetson-orin"),
        ("Jetson AGX Orin", "jetson-orin"),
        ("orin_nx", "jetson-orin"),
        ("jetson-xavier-nx", "jetson-xavier"),
        ("x86_64", "x86-64"),
        ("arm64", "aarch64"),
    ],
)
def test_spellings_of_targets(spelling, name):
    assert find_target(spelling).name == name


def test_the_first_nano_is_no_orin():
    with pytest.raises(ExportError, match=r"no target 'jetson-nano'\. Use jetson-orin, "):
        find_target("jetson-nano")
