"""`edgessm export`."""

import ast
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from edgessm.cli import options
from edgessm.cli.options import with_column_options
from edgessm.errors import ExportError

if TYPE_CHECKING:
    from edgessm.data import Columns


@with_column_options
def export(
    model: Annotated[str, Argument(help="A checkpoint, a Hugging Face name or my_file.py:build.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="The bundle; by default <model>.edgessm.")
    ] = None,
    int8: options.Int8 = False,
    int4: options.Int4 = False,
    state_bits: options.StateBits = None,
    angle_bits: options.AngleBits = None,
    weight_bits: options.WeightBits = None,
    rounding: Annotated[
        Literal["dither", "stochastic", "nearest"], Option(help="How the state is rounded.")
    ] = "dither",
    angle_form: Annotated[
        Literal["accumulated", "stored", "unwrapped"], Option(help="How angles are summed.")
    ] = "accumulated",
    round_every: Annotated[int, Option(help="Round the state once in this many events.")] = 1,
    horizon: Annotated[
        int, Option(parser=options.count, metavar="EVENTS", help="The session length to judge for.")
    ] = 10_000_000,
    target: options.Target = None,
    data: Annotated[
        Path | None, Option(help="Real events to calibrate and check on, and to keep a summary of.")
    ] = None,
    budget: options.Budget = None,
    check_events: options.CheckEvents = None,
    window: Annotated[
        int | None, Option(help="Run on windows of this many events, each from a fresh state.")
    ] = None,
    hop: Annotated[
        int | None, Option(help="Events between the starts of windows; by default --window.")
    ] = None,
    reset: Annotated[
        str,
        Option(
            metavar="POLICY", help="periodic[:N], silence[:GAP], adaptive, rollback or standby."
        ),
    ] = "never",
    weights: options.Weights = None,
    carry: Annotated[
        list[str] | None,
        Option(metavar="IN:OUT", help="An output that is the next event's value of an input."),
    ] = None,
    shape: Annotated[
        list[str] | None,
        Option(metavar="NAME:1,576", help="The shape of an input that the model leaves open."),
    ] = None,
    constant: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="An input that never changes.")
    ] = None,
    time_axis: Annotated[
        int | None, Option(help="The input's axis of time, where it cannot be worked out.")
    ] = None,
    settings: options.Settings = None,
    prefix: options.Prefix = None,
    as_json: options.Json = False,
    columns: "Columns | None" = None,
) -> None:
    """Turn a model into a step engine, and check that it tracks the original."""
    from edgessm.harness.inspect import print_export
    from edgessm.pipeline import convert
    from edgessm.report.tables import progress, say, stages

    with stages() as show:
        result = convert(
            model,
            output,
            precision=options.precision(int8, int4),
            state_bits=state_bits,
            angle_bits=angle_bits,
            weight_bits=weight_bits,
            rounding=rounding,
            angle_form=angle_form,
            round_every=round_every,
            horizon=horizon,
            target=target,
            data=data,
            columns=columns,
            settings=options.parse_settings(settings),
            prefix=prefix,
            weights=weights,
            time_axis=time_axis,
            shapes=_pairs("--shape NAME:1,576", shape, ":", _sizes),
            constants=_pairs("--constant NAME=VALUE", constant, "=", _literal),
            carry="none" if carry == ["none"] else _pairs("--carry IN:OUT", carry, ":", str),
            window=window,
            hop=hop,
            reset=reset,
            budget=options.parse_budget(budget),
            check_events=check_events,
            on_progress=show,
        )
    manifest = result.manifest
    has_angles = any(format.kind == "angle" for format in manifest.formats.values())
    if (angle_bits or angle_form != "accumulated") and not has_angles:
        unused = "--angle-bits and --angle-form change nothing: this engine has no angle to round."
        (progress.print if as_json else say)(unused)
    if as_json:
        fields = manifest.model_dump(mode="json", exclude={"sha256", "state"})
        print(
            json.dumps({"bundle": str(result.path), "state_bytes": manifest.state_bytes, **fields})
        )
        return
    print_export(manifest)
    say(f"Wrote {result.path}.")


def _pairs(
    usage: str, entries: list[str] | None, separator: str, parse: Callable[[str], Any]
) -> dict[str, Any] | None:
    pairs = {}
    for entry in entries or ():
        try:
            name, value = entry.split(separator, 1)
            pairs[name] = parse(value)
        except ValueError:
            raise ExportError(f"Cannot read {entry!r}. Write it as {usage}.") from None
    return pairs or None


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in text.split(","))


def _literal(text: str) -> Any:
    """A number, a list or a truth value as Python writes it. Anything else stays text."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
