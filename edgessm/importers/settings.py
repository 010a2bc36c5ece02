"""Deciding each setting: by the weights, then by `--set`, then by the config, never by a guess."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import Field, TypeAdapter, ValidationError

from edgessm.errors import CheckpointError
from edgessm.importers.configs import Config, our_name
from edgessm.models.base import BackboneConfig

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
FamilyConfig = TypeVar("FamilyConfig", bound=BackboneConfig)


class Choice(tuple[int, ...]):
    """The kind of a setting that is one of these integers."""


class Settings:
    """An importer states what the weights show, and then asks for the rest."""

    def __init__(self, overrides: Mapping[str, object], config: Config) -> None:
        self.overrides = {our_name(key): value for key, value in overrides.items()}
        self.config = config
        self.values: dict[str, Any] = {}
        self.assumed: dict[str, object] = {}
        self._described = False  # whether the config has shown that it is about these weights
        self._open: dict[str, str] = {}  # the settings that the user must give, and their choices

    def known(self, **facts: Any) -> None:
        """Record what the weights show. Neither `--set` nor the config may say otherwise."""
        for name, fact in facts.items():
            self.values[name] = fact
            stated = self.config.values.get(name)
            if name in self.overrides:
                if self.stated(name, type(fact)) != fact:
                    given = f"--set {name}={self.overrides[name]}"
                    raise CheckpointError(f"{given} contradicts the weights, which have {fact}.")
            elif isinstance(stated, int | float) and isinstance(fact, int | float):
                if stated != fact:
                    raise CheckpointError(
                        f"{self.config.source} gives {name} as {stated}, but the weights have "
                        f"{fact}. If it belongs to another model, pass --set config=none, or "
                        "--set config=FILE for the right one."
                    )
                self._described |= type(fact) is int

    def stated(self, name: str, kind: Any) -> Any:
        """What `--set` or the config says, or None."""
        value = self.overrides.get(name, self.config.values.get(name))
        if value is None:
            return None
        if isinstance(kind, Choice):
            kind, value = Literal[tuple(kind)], self.stated(name, int)
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            where = "--set" if name in self.overrides else f"{self.config.source} has"
            reason = error.errors()[0]["msg"].replace("Input", "It")
            raise CheckpointError(f"{where} {name}={value}. {reason}.") from None

    def assume(self, name: str, kind: Any, default: Any) -> Any:
        """A seldom changed setting, such as an epsilon: as stated, or upstream's default."""
        value = self.stated(name, kind)
        if not self._is_stated(name):
            value = self.assumed[name] = default
        self.values[name] = value
        return value

    def choose(self, name: str, kind: Any, default: Any) -> Any:
        """A choice that changes the outputs. Only a config of this model implies the default."""
        if self._described:
            return self.assume(name, kind, default)
        return self.require(name, kind, default)

    def require(self, name: str, kind: Any, stand_in: Any) -> Any:
        """A choice with no default. While it is open, `stand_in` serves until `check`."""
        if not self._is_stated(name):
            choices = kind if isinstance(kind, Choice) else get_args(kind) or ["NUMBER"]
            self._open[name] = "true|false" if kind is bool else "|".join(map(str, choices))
        return self.assume(name, kind, stand_in)

    def family_config(self, family: type[FamilyConfig], **more: Any) -> FamilyConfig:
        values = {name: self.values[name] for name in family.model_fields if name in self.values}
        try:
            return family(**values | more)
        except ValidationError as error:
            problem = error.errors()[0]
            raise CheckpointError(
                f"the shapes of the weights do not fit together: they imply "
                f"{problem['loc'][0]}={problem['input']}."
            ) from None

    def check(self) -> None:
        """Refuse settings that nothing read, and choices that are still open."""
        if unknown := [name for name in self.overrides if name not in self.values]:
            raise CheckpointError(
                f"--set {unknown[0]} does not apply to this model. "
                f"Its settings are: {', '.join(self.values) or 'none'}."
            )
        if self._open:
            flags = " ".join(f"--set {name}={choices}" for name, choices in self._open.items())
            raise CheckpointError(
                "neither the weights nor a config say how this model was built, and the choices "
                f"give different outputs. Pass what it was trained with: {flags}"
            )

    def _is_stated(self, name: str) -> bool:
        return self.overrides.get(name, self.config.values.get(name)) is not None
