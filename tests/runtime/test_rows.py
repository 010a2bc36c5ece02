"""NumPy's idea of an event is the C compiler's, for the C API and for the CUDA launcher."""

import subprocess

from edgessm.bundle.launches import read_launches
from edgessm.export import write_native
from edgessm.graph import Entry, Graph
from edgessm.graph import node as ops
from edgessm.runtime.rows import event_fields, kernel_struct, struct_of
from edgessm.signature import Features, Ids, Signature, Timing
from edgessm.targets.compiler import find_compiler


def test_the_headers_and_numpy_agree_on_an_event(tmp_path):
    """With three features, the C API's struct ends in padding."""
    signature = Signature(
        ids=Ids(name="token", count=4), features=Features(count=3), timing=Timing()
    )
    x, gap = ops.leaf("input", "x", [3], "float32"), ops.leaf("input", "gap", [], "float32")
    token = ops.leaf("input", "token", [], "int32")
    y = x * gap + ops.as_float(token)
    entry = Entry({"gap": gap, "x": x, "token": token}, {"y": y}, {"y": (3,)}, {})
    write_native(Graph(signature, {}, {"step": entry}), "model", tmp_path)
    launched = read_launches(tmp_path).entries["step"]
    structs = {
        "model_event": struct_of(event_fields(signature)),
        "edgessm_step_event": kernel_struct(signature, launched),
    }
    lines = ['#include "c/model.h"', '#include "cuda/launch.h"']
    for name, struct in structs.items():
        facts = [f"offsetof({name}, {x}) == {struct.fields[x][1]}" for x in struct.names]
        facts.append(f"sizeof({name}) == {struct.itemsize}")
        lines += [f'_Static_assert({fact}, "");' for fact in facts]
    (tmp_path / "check.c").write_text("\n".join(lines))
    subprocess.run([*find_compiler(), "-c", "check.c"], cwd=tmp_path, check=True)
    offsets = {name: 4 * word for name, word in launched.inputs.items()}
    assert offsets == {name: x[1] for name, x in structs["edgessm_step_event"].fields.items()}
