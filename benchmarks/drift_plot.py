"""The README's plot: output error against session length, beside plain rounding.

python benchmarks/drift_plot.py MODEL DATA [-o docs/drift.svg]
"""

import argparse
import tempfile
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

import edgessm

EXPORTS = {  # the colour, and the options of `convert`
    "4 bits, rounded to nearest": ("#8a919a", {"rounding": "nearest", "budget": None}),
    "--int4": ("#d9730d", {}),
    "--int8": ("#1f6feb", {"precision": "int8"}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--events", type=int, default=10_000_000)
    parser.add_argument("-o", "--output", type=Path, default=Path("docs/drift.svg"))
    arguments = parser.parse_args()
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", xlabel="events", ylabel="output error")
    for name, (colour, options) in EXPORTS.items():
        with tempfile.TemporaryDirectory() as folder:
            options = {"precision": "int4", "data": arguments.data} | options
            bundle = edgessm.convert(arguments.model, Path(folder, "model"), **options)
            result = edgessm.drift(bundle, arguments.data, events=arguments.events)
        print(f"{name}: {result.error:.2%}, {result.state_bytes:,} bytes of state")
        positions, errors = zip(*((span.stop, span.error) for span in result.bins), strict=True)
        axes.plot(positions, errors, color=colour, label=name)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_yticks([0.01, 0.03, 0.1, 0.3], ["1%", "3%", "10%", "30%"])
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(EXPORTS), frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "drift"}):
        figure.savefig(arguments.output, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
