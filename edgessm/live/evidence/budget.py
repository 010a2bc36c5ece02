"""How many stored events a rebuild may retrieve: more after risky events, and fewer in calm."""

import numpy as np

from edgessm.bundle.policy import Reason
from edgessm.meaning import Meaning
from edgessm.runtime.engine import Outputs

MAX_REPLAY = 2048
CALM_SHARE = 1 / 16  # of the most
HALF_LIFE_EVENTS = 128
USUAL_ANOMALY, RARE_ANOMALY = 1e-2, 1e-4  # the tail probabilities of risk 0 and 1


def risks(outputs: Outputs, count: int, meaning: Meaning) -> np.ndarray:
    """From 0 to 1 for each event. A policy's report of a fault counts as 1."""
    risk = np.zeros(count)
    found = meaning.by_role(outputs)
    if (stated := found.get("risk", found.get("gate_risk"))) is not None:
        risk = stated.reshape(count, -1).max(axis=1)
    elif "anomaly" in found:
        tail = np.maximum(found["anomaly"].reshape(count, -1).min(axis=1), RARE_ANOMALY)
        risk = np.log(tail / USUAL_ANOMALY) / np.log(RARE_ANOMALY / USUAL_ANOMALY)
    if "reason" in found:
        risk = np.where(found["reason"].reshape(count) >= Reason.NOT_FINITE, 1, risk)
    return np.fmax(np.fmin(risk, 1), 0)


def budget(recent_risks: np.ndarray, most: int) -> int:
    """A function of the stored events alone, so that a resumed run decides as an unbroken one."""
    ages = np.arange(len(recent_risks))[::-1]
    level = (recent_risks * 0.5 ** (ages / HALF_LIFE_EVENTS)).max(initial=0)
    return round(most * CALM_SHARE ** (1 - float(level)))
