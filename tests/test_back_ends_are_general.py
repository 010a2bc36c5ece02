"""A new family edits no back end, so none may mention one, even in a comment."""

import re
from pathlib import Path

import pytest

import edgessm
from edgessm.models import FAMILIES

STEMS = sorted({re.sub(r"(?<=[a-z]{2})\d$", "", family) for family in FAMILIES})  # mamba2: mamba
FAMILY = re.compile(rf"(?<![a-z0-9])(?:{'|'.join(STEMS)})", re.IGNORECASE)


@pytest.mark.parametrize("package", ["graph", "quant", "kernels", "export", "runtime", "targets"])
def test_no_back_end_names_a_family(package):
    folder = Path(edgessm.__file__).with_name(package)
    files = [path for path in folder.rglob("*.*") if path.suffix != ".pyc"]
    assert files
    assert [(path.name, name) for path in files for name in FAMILY.findall(path.read_text())] == []
