"""Writes the ONNX graphs that consist of the bundle's TensorRT plugin."""

from pathlib import Path

from onnx import TensorProto, helper

from edgessm.bundle import launches
from edgessm.bundle.launches import Launches
from edgessm.bundle.manifest import WEIGHTS, Manifest
from edgessm.export.onnx_graph import IR_VERSION, OPSET

DOMAIN = "edgessm"


def write_plugin_graphs(manifest: Manifest, plan: Launches, bundle: Path) -> None:
    weights = TensorProto(
        name="weights",
        dims=[(bundle / WEIGHTS).stat().st_size // 4],
        data_type=TensorProto.INT32,
        data_location=TensorProto.EXTERNAL,
        external_data=[{"key": "location", "value": WEIGHTS}],
    )
    tensor = helper.make_tensor_value_info
    state, after = (
        tensor(f"{side}.{launches.PLUGIN_STATE}", TensorProto.INT32, ["streams", plan.state_words])
        for side in ("state", "next")
    )
    for index, (entry, sizes) in enumerate(plan.entries.items()):
        events = tensor("events", TensorProto.INT32, ["streams", "events", sizes.event_words])
        outputs = tensor("outputs", TensorProto.FLOAT, ["streams", "events", sizes.output_words])
        node = helper.make_node(
            launches.PLUGIN,
            [weights.name, state.name, events.name],
            [after.name, outputs.name],
            name=entry,
            domain=DOMAIN,
            entry=index,
            plugin_version=launches.PLUGIN_VERSION,
            plugin_namespace=launches.plugin_namespace(manifest),  # before 10.10, not the domain
        )
        model = helper.make_model(
            helper.make_graph([node], entry, [state, events], [after, outputs], [weights]),
            opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, 1)],
            ir_version=IR_VERSION,
            producer_name="edgessm",
        )
        (bundle / launches.plugin_graph(entry)).write_bytes(model.SerializeToString())
