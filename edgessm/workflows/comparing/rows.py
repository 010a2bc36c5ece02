"""The seeds of one model at one precision, and their means."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from pydantic import BeforeValidator, field_serializer

from edgessm.harness.assessment import Slice
from edgessm.harness.intervals import Mean, measured
from edgessm.signature import Record
from edgessm.workflows.comparing.trials import Costs, Scores


class Run(Scores):
    """One engine."""

    source: str
    costs: Costs

    @property
    def figures(self) -> dict[str, float]:
        drift = {} if self.drift is None else {"drift": self.drift}
        return self.assessment.figures | drift | self.costs.figures


class MeanSlice(Record):
    lowest: float
    highest: float
    predictions: int  # of each seed
    figures: dict[str, Mean]


class Row(Record):
    name: str
    precision: str
    figures: Annotated[dict[str, Mean], BeforeValidator(measured)]  # those that every seed has
    not_measured: dict[str, str]  # why, by the name of a figure
    by_history: tuple[MeanSlice, ...]
    by_gap: tuple[MeanSlice, ...]
    runs: tuple[Run, ...]  # one for each seed

    @field_serializer("figures", when_used="json")
    def _with_nulls(self, figures: dict[str, Mean]) -> dict[str, Mean | None]:
        return {name: figures.get(name) for name in (*figures, *self.not_measured, "drift")}

    @staticmethod
    def of(name: str, precision: str, runs: Sequence[Run]) -> "Row":
        reasons = [part.not_measured for run in runs for part in (run.assessment, run.costs)]
        return Row(
            name=name,
            precision=precision,
            figures=_means([run.figures for run in runs]),
            not_measured={figure: why for found in reasons for figure, why in found.items()},
            by_history=_mean_slices([run.assessment.by_history for run in runs]),
            by_gap=_mean_slices([run.assessment.by_gap for run in runs]),
            runs=tuple(runs),
        )


def _means(seeds: Sequence[Mapping[str, float]]) -> dict[str, Mean]:
    shared = [name for name in seeds[0] if all(name in figures for figures in seeds)]
    return {name: Mean.over([figures[name] for figures in seeds]) for name in shared}


def _mean_slices(seeds: Sequence[Sequence[Slice]]) -> tuple[MeanSlice, ...]:
    return tuple(
        MeanSlice.model_validate(dict(same[0]) | {"figures": _means([x.figures for x in same])})
        for same in zip(*seeds, strict=False)
    )
