import pytest

from edgessm.export import write_onnx_graphs
from tests.gpu.graphs import CASES, graph_for, write_sources


@pytest.fixture(scope="session")
def every_bundle(tmp_path_factory):
    """The sources and graphs of every family and format."""
    root = tmp_path_factory.mktemp("families")
    for case in CASES:
        write_sources(graph_for(*case), root / "-".join(case))
        write_onnx_graphs(graph_for(*case), root / "-".join(case))
    return sorted(root.iterdir())
