"""Whether a model's probabilities mean what they say."""

import numpy as np

from edgessm.signature import Record

LEVELS = np.linspace(0, 1, 51)  # where the distribution of rescaled gaps is kept
CONFIDENCE_BINS = 10
_KOLMOGOROV_95 = 1.358


class Rescaling(Record):
    """The time-rescaling test. If the intensity is right, then 1 − exp(−∫λ) of a gap is uniform."""

    gaps: int
    ks: float  # the Kolmogorov–Smirnov distance from uniform
    shares: tuple[float, ...]  # of the gaps at or below each of LEVELS

    @staticmethod
    def of(expected_events: np.ndarray) -> "Rescaling":
        """From the intensity of all types, integrated over each gap."""
        levels, count = np.sort(-np.expm1(-expected_events.clip(min=0))), len(expected_events)
        excess = np.arange(1, count + 1) / count - levels
        shares = np.searchsorted(levels, LEVELS, side="right") / count
        ks = np.maximum(excess, 1 / count - excess).max()
        return Rescaling(gaps=count, ks=ks, shares=shares.tolist())

    @property
    def bound(self) -> float:
        """What `ks` of a true model stays under 95% of the time, given enough gaps."""
        return _KOLMOGOROV_95 / self.gaps**0.5


class Reliability(Record):
    """Predictions in equal bins of the probability that the model gave its first choice."""

    counts: tuple[int, ...]
    expected_hits: tuple[float, ...]  # the sum of those probabilities
    hits: tuple[int, ...]

    @staticmethod
    def of(confidences: np.ndarray, correct: np.ndarray) -> "Reliability":
        bins = np.digitize(confidences, np.arange(1, CONFIDENCE_BINS) / CONFIDENCE_BINS)
        counts, expected_hits, hits = (
            np.bincount(bins, weights, CONFIDENCE_BINS).tolist()
            for weights in (None, confidences, correct)
        )
        return Reliability(counts=counts, expected_hits=expected_hits, hits=hits)

    @property
    def ece(self) -> float:
        """The expected calibration error: how far accuracy is from confidence, on average."""
        return float(np.abs(np.subtract(self.hits, self.expected_hits)).sum() / sum(self.counts))


def confidence(logits: np.ndarray) -> np.ndarray:
    """The probability of the first choice."""
    return 1 / np.exp(logits - logits.max(axis=-1, keepdims=True)).sum(axis=-1, dtype=np.float64)
