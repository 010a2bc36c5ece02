"""Writes the ONNX graphs that consist of the bundle's TensorRT plugin."""

from collections.abc import Sequence
from pathlib import Path

from onnx import NodeProto, TensorProto, helper

from edgessm.bundle import launches
from edgessm.bundle.launches import Launches
from edgessm.bundle.manifest import WEIGHTS, Manifest
from edgessm.export.onnx_graph import serialized

DOMAIN = "edgessm"


def plugin_node(
    plugin: str, entry: int, inputs: Sequence[str], outputs: Sequence[str], manifest: Manifest
) -> NodeProto:
    return helper.make_node(
        plugin,
        inputs,
        outputs,
        name=f"{plugin}_{entry}",
        domain=DOMAIN,
        entry=entry,
        plugin_version=launches.PLUGIN_VERSION,
        plugin_namespace=launches.plugin_namespace(manifest),  # before 10.10, not the domain
    )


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
        inputs, results = [weights.name, state.name, events.name], [after.name, outputs.name]
        node = plugin_node(launches.PLUGIN, index, inputs, results, manifest)
        graph = helper.make_graph([node], entry, [state, events], [after, outputs], [weights])
        (bundle / launches.plugin_graph(entry)).write_bytes(serialized(graph))
