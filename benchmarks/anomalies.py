"""The recall of `anomaly` on planted events: python benchmarks/anomalies.py EVENTS SHARE BUNDLE...

Only the last SHARE of the file is used, so that it can be the part that training did not see.
"""

import sys

import numpy as np

import edgessm
from edgessm.measure.intervals import share_of
from edgessm.measure.stream import read_fitted, replayed

THRESHOLDS = (0.01, 0.001)
EVERY_EVENTS = 100


def plantings(clean, at, rng):
    """Each kind of anomaly, as the inputs that the events `at` get instead."""
    counts, gaps, types = np.bincount(clean["type"]), clean["gap"], clean["type"]
    usual_gap = np.convolve(gaps, np.ones(EVERY_EVENTS) / EVERY_EVENTS)[at - 1]
    return {
        "stall of 10 recent mean gaps": {"gap": gaps[at] + 10 * usual_gap},
        "stall of 100": {"gap": gaps[at] + 100 * usual_gap},
        "100 times too early": {"gap": gaps[at] / 100},
        "the rarest type": {"type": counts.argmin()},
        "any other type": {
            "type": (types[at] + rng.integers(1, len(counts), len(at))) % len(counts)
        },
    }


def rates(scores):
    shares = (
        share_of(int((scores < limit).sum()), len(scores)).scaled(100) for limit in THRESHOLDS
    )
    return "".join(f"{f'{x.value:.3g}% ({x.low:.3g} to {x.high:.3g})':28}" for x in shares)


def main(file, share, *bundles):
    for bundle in bundles:
        engine, rng = edgessm.load(bundle), np.random.default_rng(0)
        events = read_fitted(file, engine.manifest, None)
        count, columns = (
            round(len(events) * float(share)),
            replayed(events, engine.manifest, 0).columns,
        )
        clean = {name: x[-count:] for name, x in columns.items()}
        at = np.arange(EVERY_EVENTS, count, EVERY_EVENTS)
        print(f"{bundle}: {count:,} events, {len(at)} planted; anomaly below {THRESHOLDS}")
        print(f"  {'false alarms':30}{rates(engine.session().run(**clean)['anomaly'])}")
        for kind, changes in plantings(clean, at, rng).items():
            planted = {name: x.copy() for name, x in clean.items()}
            for name, values in changes.items():
                planted[name][at] = values
            print(f"  {kind:30}{rates(engine.session().run(**planted)['anomaly'][at])}")


if __name__ == "__main__":
    main(*sys.argv[1:])
