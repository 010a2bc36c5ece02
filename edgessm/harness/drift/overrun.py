"""The event at which an error starts to overrun its budget."""

import numpy as np

ALLOWANCE_SHARE = 0.1  # of the session's budget
FEWEST_ALLOWED_EVENTS = 1000
FEWEST_BREAKING_EVENTS = 10


class Overrun:
    """Page's CUSUM on the squared error, counted in one event's worth of the budget.

    Each event adds what it spends beyond its worth to a debt, or pays some back. When the debt
    passes the allowance, the budget has broken at the event where that debt began. Each column
    has a debt of its own.
    """

    def __init__(self, budget: float, session_events: int) -> None:
        self._worth = budget**2
        self._allowance = max(session_events * ALLOWANCE_SHARE, FEWEST_ALLOWED_EVENTS)
        self._events, self._deepest = 0, 0.0
        self._debt, self._since = np.zeros(1), np.zeros(1, int)  # of each column
        self.broke = False
        self.onset: int | None = None  # of the debt that broke the budget, or else the deepest

    def add(self, squared_errors: np.ndarray) -> None:
        """Take the next events' squared errors, relative to their variance: [events, columns]."""
        if self.broke:
            return
        squared_errors = squared_errors.reshape(len(squared_errors), -1)
        # `fmin` also turns a NaN into the most that one event can spend.
        spent = np.fmin(squared_errors / self._worth, self._allowance / FEWEST_BREAKING_EVENTS + 1)
        balance = self._debt + np.cumsum(spent - 1, axis=0)
        debts = balance - np.minimum.accumulate(np.minimum(balance, 0), axis=0)
        peak, column = divmod(np.minimum(debts, self._allowance).argmax(), debts.shape[1])
        if debts[peak, column] > self._deepest:
            self._deepest, self.onset = debts[peak, column], int(self._began(debts[:peak])[column])
            self.broke = bool(self._deepest >= self._allowance)
        self._debt, self._since = debts[-1], self._began(debts)
        self._events += len(debts)

    def _began(self, debts: np.ndarray) -> np.ndarray:
        """For each column, the position after the last event that left no debt."""
        positions = self._events + 1 + np.arange(len(debts))[:, None]
        return np.maximum(np.where(debts == 0, positions, 0).max(axis=0, initial=0), self._since)
