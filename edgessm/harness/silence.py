"""Whether an engine hums on zeros, as a dithered state or a rounded feedback loop can.

Such a hum is far within any budget on the error, and yet it is all that one hears in a pause.
"""

from dataclasses import replace

import numpy as np

from edgessm.harness.error import Spread, as_columns, share
from edgessm.harness.stream import Stream
from edgessm.harness.tracking import Runner, chunk_events, run_chunk
from edgessm.runtime import Engine
from edgessm.runtime.engine import width

MAX_GAIN = 10  # over the variation of the float model on silence
INAUDIBLE_SHARE = 1e-4  # of an output's usual spread
FLOAT32_STEPS = 1e-6  # of an output's size: a few steps of float32 itself
SILENT_SHARE, MIN_SILENT_EVENTS, MAX_SILENT_EVENTS = 1 / 8, 256, 16_384  # of the check's events
MAX_SIGNAL_EVENTS = 4096


class Silence:
    """Zeros from a fresh state, and again after a signal. The last quarter of each is judged."""

    def __init__(self, twin: Engine, stream: Stream) -> None:
        length = int(np.clip(stream.length * SILENT_SHARE, MIN_SILENT_EVENTS, MAX_SILENT_EVENTS))
        zeros = {name: np.zeros_like(x[:1]) for name, x in stream.columns.items()}
        self._zeros = Stream(zeros, length, stream.resets[:0])
        self._signal = replace(stream, length=min(stream.length, MAX_SIGNAL_EVENTS))
        self._chunk_events = chunk_events(width(twin.outputs), most=8192)
        meaning = twin.manifest.meaning
        self._usual = {x: Spread(meaning.role(x)) for x in meaning.predictions(twin.outputs)}
        session = twin.session()
        for chunk in _sample(stream).chunks(self._chunk_events):
            outputs = run_chunk(session, chunk)
            for name, spread in self._usual.items():
                spread.add(outputs[name])
        variances, squares = self._listen(twin.session())
        usual = np.tile(np.concatenate([x.variances() for x in self._usual.values()]), 2)
        limits = variances * MAX_GAIN**2, usual * INAUDIBLE_SHARE**2, squares * FLOAT32_STEPS**2
        self._allowed = np.max(limits, axis=0)
        self.float_hums = share(variances, self._allowed)

    @staticmethod
    def of(twin: Engine, stream: Stream) -> "Silence | None":
        """None unless the model reads float features alone, and has an answer to zeros."""
        if twin.signature.ids or twin.signature.timing:
            return None
        silence = Silence(twin, stream)
        return silence if np.isfinite(silence._allowed).all() else None

    def hums(self, runner: Runner) -> np.ndarray:
        """Each variance on silence, as a share of that which is allowed."""
        shares = share(self._listen(runner)[0], self._allowed)
        return np.fmin(shares, 1e12)  # which also stands for outputs that are not finite

    def _listen(self, runner: Runner) -> np.ndarray:
        """The variances and the mean squares of all groups of columns, in both silences."""
        fresh = self._settled(runner)
        runner.reset()
        for chunk in self._signal.chunks(self._chunk_events):
            run_chunk(runner, chunk)
        return np.concatenate([fresh, self._settled(runner)], axis=1)

    @np.errstate(all="ignore")
    def _settled(self, runner: Runner) -> np.ndarray:
        settled = self._zeros.length * 3 // 4
        moments = {name: _Moments() for name in self._usual}
        for chunk in self._zeros.chunks(self._chunk_events, cuts=[settled]):
            outputs = run_chunk(runner, chunk)
            for name in moments if chunk.start >= settled else ():
                moments[name].add(outputs[name])
        groups = [self._usual[name].grouped(x.result()) for name, x in moments.items()]
        return np.concatenate(groups, axis=1)


def _sample(stream: Stream) -> Stream:
    """Enough of a stream to show the usual spread, even if it starts with a pause."""
    return replace(stream, length=min(stream.length, stream.lap_events))


class _Moments:
    """Sums about the first row, since a hum is tiny beside the level that it rides on."""

    def __init__(self) -> None:
        self._first: np.ndarray | None = None
        self._events, self._sums = 0, np.zeros((2, 1))

    def add(self, rows: np.ndarray) -> None:
        columns = as_columns(rows)
        if self._first is None:
            self._first = columns[0]
        offsets = columns - self._first
        self._sums = self._sums + np.array([offsets.sum(axis=0), np.square(offsets).sum(axis=0)])
        self._events += len(rows)

    def result(self) -> np.ndarray:
        """[2, columns]: the variance, and the square of the level."""
        mean, square = self._sums / self._events
        return np.array([np.maximum(square - mean**2, 0), np.square(mean + self._first)])
