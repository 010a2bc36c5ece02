"""Manifests of earlier formats, as the present one would say them."""

import re
from typing import Any

from edgessm.bundle.manifest import LayerPosition, Manifest
from edgessm.meaning import REPORT, Meaning, Role

_FORMAT_1_PROSE = re.compile(
    r"(?:b?float)?(?P<bits>\d+)(?:-bit)? (?P<kind>weights|state|window|angle)"
    r"(?:, (?:(?P<input_bits>\d+)-bit inputs"
    r"|(?P<rounding>dither|stochastic|nearest)|(?P<form>\w+)))?"
    r"(?: every (?P<round_every>\d+) events)?"
)
_FORMAT_1_LAYER = re.compile(r"(?:(?P<stack>.+?)\.)??(?P<index>\d+)\.")


def from_format_1(fields: dict[str, Any]) -> Manifest:
    """Format 1 told formats in prose, and left roles and layers to names."""
    if isinstance(prose := fields.get("formats"), dict):
        fields = fields | {"formats": {part: _format(text) for part, text in prose.items()}}
    manifest = Manifest.model_validate(fields)
    state, slots = (
        tuple(x.model_copy(update={"layer": _layer(x.name)}) for x in records)
        for records in (manifest.state, manifest.slots)
    )
    update = {"meaning": _meaning(manifest), "state": state, "slots": slots}
    return manifest.model_copy(update=update)


def _layer(name: str) -> LayerPosition | None:
    found = _FORMAT_1_LAYER.match(name)
    return (found["stack"] or "", int(found["index"])) if found else None


def _format(text: object) -> object:
    if not (match := _FORMAT_1_PROSE.fullmatch(str(text))):
        return text  # for validation to refuse
    said = {key: value for key, value in match.groupdict().items() if value}
    if said["kind"] == "weights":
        said |= {"kind": "matrix", "weight_bits": said.pop("bits")}
    return said


def _meaning(manifest: Manifest) -> Meaning:
    signature, added = manifest.signature, list[Role]()
    if signature.timing and signature.timing.restarts:
        added.append("restarted")
    if manifest.window:
        added.append("ready")
    if manifest.policy:
        added += REPORT
    meaning = Meaning.by_convention(signature).with_roles({role: role for role in added})
    shapes = manifest.outputs.get("peek", {}) | manifest.outputs.get("step", {})
    if shapes.keys() >= {"attended", "span", "risk"} and manifest.family == "hybrid":
        meaning = meaning.with_roles({"attended": "gate", "span": "gate", "risk": "gate_risk"})
    if manifest.family in ("mhp", "amhp") and "intensity" in shapes and "surprise" not in shapes:
        meaning = meaning.model_copy(update={"causal_intensity": False})  # the released code's
    return meaning.settled(shapes, signature, manifest.pools or manifest.window is not None)
