"""A few points each, as SVG. Names are left to the page, where they are text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator

from edgessm.report.drift import short_count
from edgessm.report.plots import svg_data_uri

Tick = Callable[[float], str]


class Series(NamedTuple):
    name: str  # in the legend, unless empty
    colour: str
    x: Sequence[float] | Sequence[str]
    y: Sequence[float]
    style: str = "o-"  # as matplotlib writes it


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
        for series in self.series:
            look: dict[str, Any] = {"markersize": 15, "zorder": 3} if series.style == "*" else {}
            axes.plot(series.x, series.y, series.style, color=series.colour, linewidth=1.2, **look)
        if self.limit:
            axes.axvline(self.limit, color="#cf222e", linestyle=":")
        if self.x_tick:
            axes.set_xscale("log")
            _mark(axes.xaxis, self.x_tick)
        if self.y_tick:
            axes.set_yscale("log")
            _mark(axes.yaxis, self.y_tick)
        else:
            axes.yaxis.set_major_formatter("{x:.5g}")
        axes.set_position((0.15, 0.16, 0.82, 0.81))  # room for the long labels of a score
        axes.margins(0.08)
        axes.set_xlabel(self.x_label)
        axes.minorticks_off()


def _mark(axis: Axis, tick: Tick) -> None:
    lowest, highest = axis.get_view_interval()
    if highest < 200 * lowest:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(lambda value, _: tick(value))
