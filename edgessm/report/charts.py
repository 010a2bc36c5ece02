"""A few points each, as SVG. Names are left to the page, where they are text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.transforms import offset_copy

from edgessm.report.plots import Tick, mark_logarithmic, svg_data_uri
from edgessm.report.tables import short_count

BAR_SPACING_INCHES = 0.04


class Series(NamedTuple):
    name: str  # in the legend, unless empty
    colour: str
    x: Sequence[float] | Sequence[str]
    y: Sequence[float]
    style: str = "o-"  # as matplotlib writes it
    margins: Sequence[float] = ()  # of an interval around each y


@dataclass(frozen=True)
class Chart:
    """An axis with a `Tick` is logarithmic."""

    title: str
    caption: str
    series: Sequence[Series]
    x_label: str
    x_tick: Tick | None = None
    y_tick: Tick | None = short_count
    limit: float | None = None  # on x

    @property
    def legend(self) -> list[tuple[str, str]]:
        return list({series.name: series.colour for series in self.series if series.name}.items())

    def data_uri(self) -> str:
        return svg_data_uri(self._draw)

    def _draw(self, axes: Axes) -> None:
        barred = any(series.margins for series in self.series)
        for at, series in enumerate(self.series):
            # Bars at the same x would hide one another.
            _draw_series(
                axes, series, barred * BAR_SPACING_INCHES * (at - (len(self.series) - 1) / 2)
            )
        if self.limit:
            axes.axvline(self.limit, color="#cf222e", linestyle=":")
        if self.x_tick:
            axes.set_xscale("log")
            mark_logarithmic(axes.xaxis, self.x_tick)
        if self.y_tick:
            axes.set_yscale("log")
            mark_logarithmic(axes.yaxis, self.y_tick)
        else:
            axes.yaxis.set_major_formatter("{x:.5g}")
        axes.set_position((0.15, 0.16, 0.82, 0.81))  # room for the long labels of a score
        axes.margins(0.08)
        axes.set_xlabel(self.x_label)
        axes.minorticks_off()


def _draw_series(axes: Axes, series: Series, shift_inches: float) -> None:
    look: dict[str, Any] = {"color": series.colour, "linewidth": 1.2}
    if series.style == "*":
        look |= {"markersize": 15, "zorder": 3}
    drawn: list[Any] = axes.plot(series.x, series.y, series.style, **look)
    if series.margins:
        drawn += axes.errorbar(
            series.x, series.y, series.margins, fmt="none", **look
        ).get_children()
    for artist in drawn:  # only now, since the axes scale themselves to unshifted data alone
        artist.set_transform(offset_copy(axes.transData, artist.figure, shift_inches))
