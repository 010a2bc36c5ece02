"""Works out what a module's `forward` takes: by names, by an example, and by trying it."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from edgessm.errors import ExportError
from edgessm.signature import Features, Ids, Record, Signature, Timing
from edgessm.tracing.layers import Whereabouts

Example = Tensor | Sequence[Tensor] | Mapping[str, Tensor]

NAMES = {
    "x": "features feats inputs_embeds",
    "type": "type types type_seq type_seqs event_type event_types mark marks",
    "token": "token tokens token_ids input_ids ids idx",
    "gap": "gap gaps dt dts delta deltas delta_t time_delta time_deltas time_delta_seqs",
    "time": "time times t timestamp timestamps time_seq time_seqs",
}
_ROLES = {name: role for role, names in NAMES.items() for name in names.split()}
_WIDTHS = ("in_features", "input_size", "in_channels", "num_features", "num_channels")
_IDS, _TIMES = ("type", "token"), ("gap", "time")
TRIAL_EVENTS = (19, 23)  # primes, so that time is not taken for another axis
LATEST_TIME = 1e6
_HOW = "--set inputs=ARGUMENT:ROLE,... with the roles x, type, token, gap and time"


class Options(Record):
    """What `--set` can say about a user's module."""

    inputs: str | None = None
    outputs: str | None = None
    features: PositiveInt | None = None
    ids: PositiveInt | None = None
    max_time: PositiveFloat | None = None
    first_gap: float = 0.0


@dataclass(frozen=True)
class Arguments:
    """How to pass a stream model's inputs to a module."""

    roles: dict[str, str]  # by the name of the argument
    features: int | None = None
    time_column: bool = False  # whether times are [batch, length, 1]
    unused: tuple[str, ...] = ()  # the optional tensors that the user said nothing about

    def call(self, module: nn.Module, inputs: Mapping[str, Tensor], **given: Any) -> Any:
        for name, role in self.roles.items():
            value = inputs["elapsed" if role == "time" else role].clone()  # it may be overwritten
            given[name] = value[..., None] if role in _TIMES and self.time_column else value
        first = next(iter(given))
        leading = [given.pop(first)] if first == _parameters(module)[0].name else []
        return module(*leading, **given)

    def trial(self, length: int) -> dict[str, Tensor]:
        """Inputs that any module of this shape takes."""
        ids, gap = torch.zeros(1, length, dtype=torch.int64), torch.ones(1, length)
        x = torch.ones(1, length, self.features or 0)
        return {"type": ids, "token": ids, "x": x, "gap": gap, "elapsed": gap.cumsum(1)}


def find_arguments(module: nn.Module, options: Options, example: Example | None) -> Arguments:
    """The one way of calling `module` that works. If several do, the user must choose."""
    examples = _by_argument(module, example)
    if options.inputs is not None:
        choices = [_stated_roles(module, options.inputs)]
    elif examples:
        choices = [{name: _role_of_example(name, x) for name, x in examples.items()}]
    else:
        choices = _roles_by_name(module)
    candidates = [
        candidate for roles in choices for candidate in _shapes(module, roles, options, examples)
    ]
    failures = [_failure(module, candidate) for candidate in candidates]
    working = [c for c, failure in zip(candidates, failures, strict=True) if failure is None]
    if not working:
        raise next(filter(None, failures), None) or _open_features()
    found = working[0]
    if any(other.roles != found.roles for other in working):
        raise ExportError(f"The model takes both ids and features. Say which with {_HOW}.")
    if found.features and not (options.features or examples):
        wider = replace(found, features=found.features + 1)
        if any(c.features != found.features for c in working) or not _failure(module, wider):
            raise _open_features()
    if options.inputs is None and not examples:
        optional = [p.name for p in _parameters(module) if p.default is None]
        found = replace(found, unused=tuple(name for name in optional if name not in found.roles))
    return found


def signature_of(module: nn.Module, arguments: Arguments, options: Options) -> Signature:
    roles = set(arguments.roles.values())
    ids = features = timing = None
    for name in roles.intersection(_IDS):
        count = options.ids or _count_ids(module, arguments)
        ids = Ids(name="type" if name == "type" else "token", count=count)
    if arguments.features:
        features = Features(count=arguments.features)
    if "time" in roles:
        span = options.max_time
        timing = Timing(origin=0.0, max_time=span or LATEST_TIME, restarts=span is not None)
    elif "gap" in roles:
        timing = Timing(first_gap=options.first_gap)
    for setting, applies in (
        ("ids", ids),
        ("features", features),
        ("max_time", "time" in roles),
        ("first_gap", timing and "time" not in roles),
    ):
        if setting in options.model_fields_set and not applies:
            raise ExportError(f"--set {setting} does not apply: the model takes {sorted(roles)}.")
    return Signature(ids=ids, features=features, timing=timing)


def _parameters(module: nn.Module) -> list[inspect.Parameter]:
    """Those of `forward`. A Sequential's, and a bare `*args`, count as one."""
    parameters = list(inspect.signature(module.forward).parameters.values())
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return named or [inspect.Parameter("input", inspect.Parameter.POSITIONAL_ONLY)]


def _by_argument(module: nn.Module, example: Example | None) -> dict[str, Tensor]:
    names = [parameter.name for parameter in _parameters(module)]
    if not isinstance(example, Mapping):
        values = example if isinstance(example, Sequence) else [] if example is None else [example]
        example = dict(zip([*names, "one too many"], values, strict=False))
    if not all(name in names and torch.is_tensor(x) for name, x in example.items()):
        raise ExportError(f"example= must hold tensors for forward({', '.join(names)}).")
    return dict(example)


def _stated_roles(module: nn.Module, text: str) -> dict[str, str]:
    names, roles = [parameter.name for parameter in _parameters(module)], {}
    for entry in text.split(","):
        name, _, role = entry.strip().partition(":")
        if name not in names or role not in NAMES:
            raise ExportError(f"--set inputs={text}: forward takes {', '.join(names)}. Use {_HOW}.")
        roles[name] = role
    return roles


def _role_of_example(name: str, value: Tensor) -> str:
    named = _ROLES.get(name)
    if value.ndim == 2 and not value.is_floating_point() and named not in _TIMES:
        return "type" if named == "type" else "token"
    if named in _TIMES:
        return str(named)
    if value.ndim == 3:
        return "x"
    raise ExportError(
        f"The example of {name} is {list(value.shape)}. Features are [batch, length, features] "
        f"and ids [batch, length]. If it is a gap or a time, say which with {_HOW}."
    )


def _roles_by_name(module: nn.Module) -> list[dict[str, str]]:
    """The first argument, unless its name tells, is features or ids."""
    first, *others = _parameters(module)
    roles = {}
    for parameter in others:
        role, required = _ROLES.get(parameter.name), parameter.default is parameter.empty
        if required and (role or parameter.name == "x"):
            roles[parameter.name] = role or "x"
        elif required or role in _TIMES:
            doubt = "what it is" if required else "whether the model was trained with it"
            raise ExportError(
                f"forward takes {parameter.name}, and nothing says {doubt}. Name the arguments "
                f"to pass with {_HOW}, or give example= inputs."
            )
    if first.name in _ROLES:
        return [{first.name: _ROLES[first.name]} | roles]
    embeds = any(isinstance(layer, nn.Embedding) for layer in module.modules())
    may_be_ids = embeds and not set(roles.values()).intersection(_IDS)
    kinds = ["token"] * may_be_ids + ["x"] * ("x" not in roles.values() or not may_be_ids)
    return [{first.name: kind} | roles for kind in kinds]


def _shapes(
    module: nn.Module, roles: dict[str, str], options: Options, examples: dict[str, Tensor]
) -> list[Arguments]:
    """Every shape that these inputs may have, the likeliest first."""
    kinds = ["ids" if role in _IDS else role for role in roles.values()]
    if len(set(kinds)) < len(kinds):
        raise ExportError(
            f"An event has one x, one id, one gap and one time, but {roles} has more."
        )
    shown = {role: examples[name] for name, role in roles.items() if name in examples}
    timed = any(role in _TIMES for role in kinds)
    widths: Sequence[int | None] = [None]
    if "x" in kinds:
        stated = options.features or ("x" in shown and shown["x"].shape[-1])
        widths = [stated] if stated else _layer_widths(module, timed)
    columns = [x.ndim == 3 for role, x in shown.items() if role in _TIMES][:1]
    columns = columns or ([False, True] if timed else [False])
    return [Arguments(roles, *shape) for shape in product(widths, columns)]


def _layer_widths(module: nn.Module, timed: bool) -> list[int]:
    """The layers' input widths; less one, too, where the gap may be appended to the features."""
    widths = [getattr(layer, name, None) for layer in module.modules() for name in _WIDTHS]
    both = [n - less for n in widths if isinstance(n, int) for less in range(1 + timed)]
    return [width for width in dict.fromkeys(both) if width > 0]


def _failure(module: nn.Module, arguments: Arguments) -> ExportError | None:
    length = TRIAL_EVENTS[0]
    taken = ", ".join(
        f"{name} as {role} {[1, length, arguments.features] if role == 'x' else [1, length]}"
        for name, role in arguments.roles.items()
    )
    remedy = (
        "It must take sequences of any length, batch first. If these inputs are wrong, pass "
        "--set features=N, --set inputs=ARGUMENT:ROLE or example= inputs."
    )
    try:
        with Whereabouts(module).explaining(f"Given {taken}", remedy):
            arguments.call(module, arguments.trial(length))
    except ExportError as error:
        return error
    return None


def _open_features() -> ExportError:
    return ExportError(
        "The model's layers do not show how many features an event has. "
        "Pass --set features=N, or example= inputs."
    )


def _count_ids(module: nn.Module, arguments: Arguments) -> int:
    """The size of the smallest embedding that reads the ids as they are."""
    inputs, sizes = arguments.trial(TRIAL_EVENTS[0]), []

    def note(layer: nn.Embedding, args: tuple[Tensor, ...]) -> None:
        if args and torch.equal(args[0].flatten(), inputs["token"].flatten()):
            sizes.append(layer.num_embeddings)

    embeddings = [layer for layer in module.modules() if isinstance(layer, nn.Embedding)]
    hooks = [layer.register_forward_pre_hook(note) for layer in embeddings]
    arguments.call(module, inputs)
    for hook in hooks:
        hook.remove()
    if not sizes:
        raise ExportError("No Embedding shows how many ids there are. Pass --set ids=N.")
    return min(sizes)
