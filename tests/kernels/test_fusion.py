import pytest

from edgessm.export.c import write_c_project
from edgessm.export.layout import describe
from edgessm.kernels.loops import Loop
from edgessm.kernels.program import schedule
from edgessm.quant import Quantizer
from edgessm.tracing import trace
from tests.engines import point_process


def int8_graph(family, **settings):
    quantizer = Quantizer(trace(point_process(family, **settings)))
    return quantizer.apply(quantizer.plan("int8"))


@pytest.mark.parametrize("family", ["mhp", "amhp", "mamba1", "mamba2", "mamba3"])
def test_the_decoded_state_never_leaves_its_kernel(family):
    graph = int8_graph(family, d_model=64, d_state=32)
    state_values = max(slot.initial.size for slot in graph.slots.values())
    for kernel in schedule(graph).functions["step"].kernels:
        if isinstance(kernel, Loop):
            scratch = [x.buffer.size for x in kernel.accesses() if x.buffer.space == "scratch"]
            assert max(scratch, default=0) < state_values


def test_more_layers_add_calls_but_no_kernels(tmp_path):
    kernels = []
    for layers in (3, 9):
        graph = int8_graph("mamba1", n_layers=layers)
        write_c_project(graph, describe(graph, "model"), tmp_path / str(layers))
        kernels.append((tmp_path / str(layers) / "src/step.inc").read_text().count("KERNEL void"))
    assert kernels[0] == kernels[1] > 0
