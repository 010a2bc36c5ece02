import numpy as np

from edgessm.graph.node import apply
from tests.engines import engines_of, graph_of


def test_softplus_neither_overflows_nor_loses_small_values(tmp_path):
    x = np.array([-80, -20, -12.3392, 12, 20, 90, 1e4], np.float32)
    (cuda,) = engines_of(
        graph_of(lambda x: {"y": apply("softplus", x)}, x.size), tmp_path, ["cuda"]
    )
    expected = np.logaddexp(x.astype(float), 0)
    np.testing.assert_allclose(cuda.session().step(x=x)["y"], expected, rtol=6e-6)
