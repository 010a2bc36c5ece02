"""The event at which an error starts to overrun its budget."""

import numpy as np

ALLOWANCE_SHARE = 0.1  # of the session's budget
FEWEST_ALLOWED_EVENTS = 1000
FEWEST_BREAKING_EVENTS = 10


class Overrun:
    """Page's CUSUM on the squared error, counted in one event's worth of the budget.

    Each event adds what it spends beyond its worth to a debt, or pays some back. When the debt
    passes the allowance, the budget has broken at the event where that debt began.
    """

    def __init__(self, budget: float, session_events: int) -> None:
        self._worth = budget**2
        self._allowance = max(session_events * ALLOWANCE_SHARE, FEWEST_ALLOWED_EVENTS)
        self._events = self._since = 0
        self._debt = self._deepest = 0.0
        self.broke = False
        self.onset: int | None = None  # of the debt that broke the budget, or else the deepest

    def add(self, squared_errors: np.ndarray) -> None:
        """Take the next events' squared errors, relative to their output's variance."""
        if self.broke:
            return
        # `fmin` also turns a NaN into the most that one event can spend.
        spent = np.fmin(squared_errors / self._worth, self._allowance / FEWEST_BREAKING_EVENTS + 1)
        balance = self._debt + np.cumsum(spent - 1)
        debts = balance - np.minimum.accumulate(np.minimum(balance, 0))
        peak = int(np.minimum(debts, self._allowance).argmax())
        if debts[peak] > self._deepest:
            self._deepest, self.onset = debts[peak], self._began(debts[:peak])
            self.broke = bool(self._deepest >= self._allowance)
        self._debt, self._since = debts[-1], self._began(debts)
        self._events += len(debts)

    def _began(self, debts: np.ndarray) -> int:
        """The position after the last event that left no debt."""
        settled = np.flatnonzero(debts == 0)
        return self._events + int(settled[-1]) + 1 if len(settled) else self._since
