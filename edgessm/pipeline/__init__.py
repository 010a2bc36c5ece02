"""`edgessm export`: from a model to a checked bundle."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from edgessm.bundle import Manifest, drafting, write_manifest
from edgessm.bundle.formats import AngleForm, Rounding
from edgessm.bundle.manifest import Withheld
from edgessm.data import Columns, Events
from edgessm.errors import ExportError
from edgessm.export import cross_compile
from edgessm.graph.windows import Windows, clip_by_clip, windowed
from edgessm.health import parse_policy
from edgessm.measure.stream import Stream, in_plausible_spans, off_centre, refuses_late_events
from edgessm.models.base import StreamModel
from edgessm.pipeline import check as checking
from edgessm.pipeline.build import Build, add_policy, check_can_reset
from edgessm.pipeline.check import ClipSession, clip_length
from edgessm.pipeline.load import Model, load_source, step_graph
from edgessm.quant import Plan, Precision, Quantizer
from edgessm.targets.board import find_target
from edgessm.tracing.adapter import UserModel
from edgessm.tracing.arguments import Example

HORIZON_EVENTS = 10_000_000
CLIPS_PER_SESSION = 3  # in the check of an engine that starts afresh by itself


@dataclass(frozen=True)
class Exported:
    """The result of `convert`. It can be passed wherever a bundle's path can."""

    path: Path
    manifest: Manifest

    def __fspath__(self) -> str:
        return str(self.path)


def convert(
    model: Model,
    bundle: str | PathLike[str] | None = None,
    *,
    precision: str = "float32",
    state_bits: int | None = None,
    angle_bits: int | None = None,
    weight_bits: int | None = None,
    rounding: Rounding = "dither",
    angle_form: AngleForm = "accumulated",
    round_every: int = 1,
    budget: float | Literal["default"] | None = "default",
    horizon: int = HORIZON_EVENTS,
    check_events: int | None = None,
    target: str | None = None,
    data: str | PathLike[str] | Events | None = None,
    columns: Columns | None = None,
    settings: Mapping[str, object] | None = None,
    prefix: str | None = None,
    weights: str | PathLike[str] | None = None,
    example: Example | None = None,
    time_axis: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, object] | None = None,
    carry: Mapping[str, str] | Literal["none"] | None = None,
    window: int | None = None,
    hop: int | None = None,
    reset: str = "never",
    on_progress: Callable[[str], None] = lambda stage: None,
) -> Exported:
    """Export a checkpoint or a module, and check every back end against the float model.

    `precision` is float32, int8 or int4. Parts that break the error `budget` get more bits, unless
    their bits are named; with None, all formats stay as asked. If the check fails, `CheckError` is
    raised and nothing is written. `check_events=0` skips it. Long-run risks are judged at
    `horizon` events.

    A module, or `my_file.py:build`, takes its `weights` from a file if one is named; `example`
    inputs settle what its code leaves open, as do its `time_axis`, the `shapes` of its arguments
    and `constants` for them. `carry` names the output that each argument is fed. With `window`, the
    engine runs the model afresh on that many events, every `hop` events. `reset` names the policy
    to run inside the engine.
    """
    state_bits, angle_bits, weight_bits, round_every, budget = map(
        _plain, (state_bits, angle_bits, weight_bits, round_every, budget)
    )
    horizon, check_events, window, hop = map(_plain, (horizon, check_events, window, hop))
    asked = Precision(
        precision, state_bits, angle_bits, weight_bits, rounding, angle_form, round_every
    )
    limit = asked.budget if budget == "default" else budget
    _check_numbers(limit, check_events, horizon)
    device, windows = find_target(target), Windows.from_options(window, hop)
    policy = parse_policy(reset)
    layout = {"time_axis": time_axis, "shapes": shapes, "constants": constants}
    layout["carry"] = {} if carry == "none" else carry
    settings = {**(settings or {}), **{key: x for key, x in layout.items() if x is not None}}
    on_progress("reading the model")
    loaded, events = load_source(model, settings, prefix, data, columns, weights, example)
    pools = checking.pools(loaded.model, windows)
    check_can_reset(policy, starts_afresh=pools or windows is not None)
    path = Path(bundle or f"{loaded.name}.edgessm")

    with (
        drafting(path) as draft,
        tempfile.TemporaryDirectory(prefix=".", dir=draft.parent) as scratch,
    ):
        on_progress("tracing")
        graph = step_graph(loaded, events)
        graph = windowed(graph, windows) if windows else graph
        reference, stream = checking.plan_check(loaded.model, graph, events, check_events, windows)
        if clip_events := (clip_length(loaded, graph) if pools else None):
            reference = ClipSession(reference, graph, clip_events)
            graph = clip_by_clip(graph, clip_events)
            stream = stream and replace(stream, resets=stream.resets[::CLIPS_PER_SESSION])
        harder: list[Stream] = []
        if stream and events is None:
            asked, stream, harder = _without_events(loaded.model, asked, limit, stream)
        manifest, quantizer, plan = Build(
            name=path.resolve().name.removesuffix(".edgessm"),
            graph=graph,
            module=None if windows else loaded.model,
            reference=reference,
            events=events,
            stream=stream,
            asked=asked,
            budget=limit,
            horizon=horizon,
            folder=draft,
            scratch=Path(scratch),
            on_progress=on_progress,
            harder=harder,
        ).run()
        facts = {
            "family": loaded.family,
            "assumed": {key: str(value) for key, value in loaded.assumed.items()},
            "target": device and device.name,
            "window": windows and windows.length,
            "hop": windows and windows.hop,
            "pools": pools,
            "clip_events": clip_events,
            "withheld": _withheld(quantizer, plan, asked) if asked.scale_unknown else None,
        }
        if policy.kind != "never":
            on_progress("calibrating the reset policy")
            manifest = add_policy(policy, quantizer.apply(plan), manifest, events, draft)
        if device:
            on_progress(f"compiling for {device.name}")
            cross_compile(draft, manifest, device)
        manifest = write_manifest(draft, manifest.model_copy(update=facts))
    return Exported(path, manifest)


def _without_events(
    model: StreamModel, asked: Precision, budget: float | None, stream: Stream
) -> tuple[Precision, Stream, list[Stream]]:
    """For a simulated stream: the safe formats, the stream to check on, and harder ones."""
    signature, harder = model.signature, []
    if signature.features and not signature.summary and budget and not asked.is_exact:
        asked, harder = replace(asked, scale_unknown=True), [off_centre(stream)]
    # A user's module keeps the long pass, which is what shows a lost memory.
    if refuses_late_events(signature) and not (len(stream.resets) or isinstance(model, UserModel)):
        stream, harder = in_plausible_spans(stream), [*harder, stream]
    return asked, stream, harder


def _withheld(quantizer: Quantizer, plan: Plan, asked: Precision) -> Withheld:
    informed = Quantizer(quantizer.graph)
    narrowest = informed.code_bytes(informed.plan(replace(asked, scale_unknown=False)))
    weights, state = (a - b for a, b in zip(quantizer.code_bytes(plan), narrowest, strict=True))
    return Withheld(weight_bytes=weights, state_bytes=state)


def _plain(option: Any) -> Any:
    """A NumPy or torch scalar as Python's, and a count that is written like 1e5 as an integer."""
    value = option.item() if getattr(option, "shape", None) == () else option
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _check_numbers(budget: object, check_events: int | None, horizon: int) -> None:
    if budget is not None and not (isinstance(budget, int | float) and 0 < budget < 1):
        raise ExportError(
            f"--budget {budget}: pass a fraction such as 0.03, or none (None in Python)."
        )
    if check_events is not None and not (isinstance(check_events, int) and check_events >= 0):
        raise ExportError("--check-events must be whole, and must not be negative.")
    if not (isinstance(horizon, int) and 1 <= horizon <= 1e18):
        raise ExportError(f"--horizon {horizon}: pass the number of events that a session may see.")
