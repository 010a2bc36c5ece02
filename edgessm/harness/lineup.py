"""The policies that a stress test compares."""

from collections.abc import Sequence

from edgessm.bundle import Manifest
from edgessm.bundle.policy import Limits, Policy
from edgessm.errors import EdgessmError
from edgessm.harness.limits import calibrated
from edgessm.harness.stream import Stream
from edgessm.harness.stress import NEVER
from edgessm.health.choice import parse_policy
from edgessm.runtime.native import NativeEngine

PERIODS = ("periodic:100", "periodic:1000", "periodic:10000")
USUAL = (*PERIODS, "silence", "adaptive", "rollback", "standby")


def own_limits(manifest: Manifest) -> Limits | None:
    limits = manifest.policy and manifest.policy.limits
    return limits if limits and limits.events else None


def parse_lineup(texts: Sequence[str], manifest: Manifest) -> list[Policy]:
    """Those named, or else the usual ones; and the bundle's own."""
    usual = [text for text in USUAL if text != "silence" or manifest.signature.timing]
    asked = [policy for policy in map(parse_policy, texts or usual) if policy != NEVER]
    return [*asked, manifest.policy] if manifest.policy else asked


def settle_lineup(
    asked: Sequence[Policy], engine: NativeEngine, early: Stream
) -> tuple[Policy, list[Policy]]:
    """The adaptive policy, and the calibrated lineup. All monitors share one set of limits."""
    limits = own_limits(engine.manifest)
    named = [p.limits for p in asked if p.limits and p.limits != Limits()]
    if len({x.false_rate for x in named}) > 1:
        raise EdgessmError(
            "The monitors take one rate of false alarms per run, and a bundle that has limits "
            "keeps its own. Name one rate, for a bundle exported without --reset."
        )
    adaptive = Policy(kind="adaptive", limits=limits or next(iter(named), Limits()))
    if not limits:
        adaptive = calibrated(adaptive, engine, early)
    settled = (
        adaptive.model_copy(update={"kind": p.kind}) if p.limits else calibrated(p, engine, early)
        for p in asked
    )
    return adaptive, [NEVER, *{str(policy): policy for policy in settled}.values()]
