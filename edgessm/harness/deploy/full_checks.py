"""The checks of `edgessm verify --full` on one back end. Each compares it with the native one."""

from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any, Literal

import numpy as np

from edgessm.bundle.policy import Action, Limits, Policy
from edgessm.errors import BundleError, CheckError, EdgessmError, ExportError, PolicyError
from edgessm.harness.bench import Benchmark, bench
from edgessm.meaning import REPORT
from edgessm.measure.policies import PolicyRunner
from edgessm.measure.stream import Stream, replayed, simulated
from edgessm.runtime import open_engine, vectors
from edgessm.runtime.engine import Engine, Outputs, Streams
from edgessm.runtime.native import NativeEngine
from edgessm.runtime.rows import joined, length_of, part_of, run_through
from edgessm.signature import Record
from edgessm.targets.packages import UnavailableError

SIMULATED_EVENTS, MAX_LONG_EVENTS, LONG_BLOCK_EVENTS = 4096, 100_000, 256
LONG_SECONDS = 10  # for each second that `bench` is given
MAX_STREAMS, MAX_STREAMS_BYTES, FED_EVENTS_PER_STREAM = 100, 256 << 20, 10
POLICY_EVENTS, DAMAGED_AT = 100, 50
# In a long session, two engines round their states independently, so their errors add.
LONG_TOLERANCE_FACTOR = 2
EXACT_BACKENDS = ("native", "cuda", "tensorrt:plugin")  # they run the bundle's own kernels

Status = Literal["passed", "failed", "measured", "not measured"]


class CheckOutcome(Record):
    status: Status
    detail: str  # what was found, or why nothing was
    figures: dict[str, Any] = {}


class BackendChecks:
    """A check returns its outcome, or raises what stopped it."""

    def __init__(self, bundle: Path, backend: str, seconds: float) -> None:
        self.backend, self.seconds, self.engine = backend, seconds, open_engine(bundle, backend)
        self.reference = NativeEngine(bundle, self.engine.manifest)
        events = simulated(self.engine.manifest, SIMULATED_EVENTS)
        self.stream: Stream = replayed(events, self.engine.manifest, MAX_LONG_EVENTS)

    def test_vectors(self) -> CheckOutcome:
        found = vectors.verify(self.engine)
        return self._agreement(f"{found.events} events", found.error, found.same_bits)

    def long_session(self) -> CheckOutcome:
        sessions, ends_s = self._both(Engine.session), perf_counter() + LONG_SECONDS * self.seconds
        errors, same_bits, events = [], True, 0
        for chunk in self.stream.chunks(LONG_BLOCK_EVENTS):
            for session in sessions * chunk.afresh:
                session.reset()
            actual, expected = (run_through(session, chunk.columns) for session in sessions)
            errors.append(self._errors(actual, expected))
            same_bits, events = same_bits and _same_bits(actual, expected), chunk.stop
            if perf_counter() > ends_s:
                break
        error = float(np.sqrt(np.mean(np.square(errors), axis=0)).max())
        return self._agreement(f"{events:,} events", error, same_bits)

    def many_streams(self) -> CheckOutcome:
        """All streams take one step together, and then events in random order."""
        count = int(np.clip(MAX_STREAMS_BYTES // max(self.engine.state_bytes, 1), 2, MAX_STREAMS))
        events = self._events(count * (FED_EVENTS_PER_STREAM + 1))
        first, rest = part_of(events, np.s_[:count]), part_of(events, np.s_[count:])
        order = np.random.default_rng(0).integers(count, size=length_of(rest))

        def answers(streams: Streams) -> Outputs:
            together = streams.step(**first)
            return joined([together, streams.feed(order, **rest).outputs])

        actual, expected = map(answers, self._both(lambda engine: engine.streams(count)))
        what = f"{length_of(events):,} events over {count} streams"
        return self._agreement(
            what, max(self._errors(actual, expected)), _same_bits(actual, expected)
        )

    def reset_policy(self) -> CheckOutcome:
        """The bundle's own policy, or else `rollback`, on a state that is damaged halfway."""
        manifest = self.engine.manifest
        if manifest.pools or manifest.window or not any(x.finite_check for x in manifest.state):
            raise UnavailableError("This model takes no reset policy.")
        policy = manifest.policy or Policy(kind="rollback", limits=Limits())
        actual, expected = self._both(lambda engine: self._actions(engine, policy))
        if not np.array_equal(actual, expected):
            raise CheckError(f"Under {policy}, its actions differ from the native back end's.")
        if not (actual[0] > Action.ALERT).any():
            raise CheckError(f"Under {policy}, a damaged state brought no action.")
        taken = ", ".join(Action(x).name.lower() for x in np.unique(actual[0]).tolist() if x)
        return CheckOutcome(status="passed", detail=f"{policy}: the same actions ({taken})")

    def latency(self) -> CheckOutcome:
        found = self._benchmark
        figures = found.model_dump(include={"p50_us", "p99_us", "run_us", "throughput", "path"})
        detail = f"{found.p50_us:.3g} µs a step, {found.run_us:.3g} µs an event of a run"
        if code := getattr(self.engine, "code", None):
            trials = code.trials.items()
            figures["launch_shapes_us"] = {n: {str(s): x[s] for s in x} for n, x in trials}
        return CheckOutcome(status="measured", detail=detail, figures=figures)

    def energy(self) -> CheckOutcome:
        if not (energy := self._benchmark.energy):
            raise UnavailableError(
                self._benchmark.not_measured.get("energy", "No meter is in use.")
            )
        detail = f"{energy.per_event_j.median * 1e6:.3g} µJ an event, by {energy.meter}"
        return CheckOutcome(status="measured", detail=detail, figures=energy.model_dump())

    @cached_property
    def _benchmark(self) -> Benchmark:
        return bench(self.engine.folder, backend=self.backend, seconds=self.seconds)

    def _both(self, make: Callable[[Engine], Any]) -> list[Any]:
        if self.backend == "native":  # its fastest path is compared with its portable one
            try:
                self.reference.path = "plain"
            except BundleError:
                raise UnavailableError("The library has no plain path to compare with.") from None
        return [make(self.engine), make(self.reference)]

    def _events(self, count: int) -> Outputs:
        return part_of(self.stream.columns, np.arange(count) % self.stream.lap_events)

    def _actions(self, engine: Engine, policy: Policy) -> np.ndarray:
        """The action, reason and layers of each event."""
        state, run = _guarded_stream(engine, policy)
        events = self._events(POLICY_EVENTS)
        early = run(part_of(events, np.s_[:DAMAGED_AT]))
        for field in engine.manifest.state:
            if field.finite_check:
                state[field.span] = 0xFF  # NaNs, which every policy acts on
        late = run(part_of(events, np.s_[DAMAGED_AT:]))
        return np.concatenate([early, late], axis=1).astype(np.int64)

    def _errors(self, actual: Outputs, expected: Outputs) -> list[float]:
        names = self.engine.manifest.meaning.predictions(self.engine.outputs)
        return [vectors.relative_error(actual[name], expected[name]) for name in names]

    def _agreement(self, what: str, error: float, same_bits: bool) -> CheckOutcome:
        if not same_bits and self.backend in EXACT_BACKENDS:
            raise CheckError(f"{what}: its bits differ from the native ones, by {error:.2%}.")
        if error > (allowed := LONG_TOLERANCE_FACTOR * vectors.tolerance_of(self.engine)):
            raise CheckError(f"{what}: {error:.2%} off, and {allowed:.2%} is allowed.")
        detail = f"{what}: {'the same bits' if same_bits else f'within {error:.2g}'}"
        return CheckOutcome(status="passed", detail=detail, figures={"error": error})


CHECKS: dict[str, Callable[[BackendChecks], CheckOutcome]] = {
    "test vectors": BackendChecks.test_vectors,
    "long session": BackendChecks.long_session,
    "many streams": BackendChecks.many_streams,
    "reset policy": BackendChecks.reset_policy,
    "latency": BackendChecks.latency,
    "energy": BackendChecks.energy,
}


def outcomes_of(bundle: Path, backend: str, seconds: float) -> Iterator[tuple[str, CheckOutcome]]:
    try:
        checks = BackendChecks(bundle, backend, seconds)
    except EdgessmError as error:
        yield from not_started(outcome_of(error)).items()
        return
    for name, check in CHECKS.items():
        try:
            yield name, check(checks)
        except EdgessmError as error:
            yield name, outcome_of(error)


def outcome_of(error: EdgessmError) -> CheckOutcome:
    lacking = isinstance(error, UnavailableError | PolicyError)
    return CheckOutcome(status="not measured" if lacking else "failed", detail=str(error))


def not_started(why: CheckOutcome) -> dict[str, CheckOutcome]:
    first, *others = CHECKS
    skipped = CheckOutcome(status="not measured", detail="The back end did not start.")
    return {first: why} | dict.fromkeys(others, skipped)


def _guarded_stream(engine: Engine, policy: Policy) -> tuple[np.ndarray, Callable[[Outputs], Any]]:
    """A state, and a function that steps it and gives the policy's three outputs."""
    if engine.manifest.policy:
        session = engine.session()
        return session.state, lambda events: [*session.run(**events).values()][-len(REPORT) :]
    try:
        runner = PolicyRunner(engine, [policy])
    except ExportError:
        raise UnavailableError(
            "The bundle has no policy, and none can be compiled here. Export it with --reset."
        ) from None
    state = runner.start(policy)
    return state, lambda events: runner.run(policy, state, events)[1 : 1 + len(REPORT)]


def _same_bits(actual: Outputs, expected: Outputs) -> bool:
    """Processors differ in the bits of a NaN."""
    return all(np.array_equal(actual[name], x, equal_nan=True) for name, x in expected.items())
