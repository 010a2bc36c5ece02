"""A machine, and a bundle's standing on it."""

import shlex
from typing import TYPE_CHECKING

from edgessm.report.tables import print_table, say

if TYPE_CHECKING:
    from edgessm.harness.deploy import Deployed, Verification
    from edgessm.harness.deploy.doctor import Diagnosis


def print_diagnosis(diagnosis: "Diagnosis") -> None:
    board, gpu = diagnosis.board, diagnosis.gpu
    say(f"{board}, Python {diagnosis.python}" + (f", {gpu.name} (sm_{gpu.sm})" if gpu else ""))
    if board.target:
        say(f"To export for this machine on another, pass --target {board.target}.")
    print_table(
        ["", "", ""],
        [(f.ability, "yes" if f.available else "no", f.detail) for f in diagnosis.findings],
    )


def print_verification(verification: "Verification") -> None:
    rows = [
        (backend, "passed", "the same bits" if result.same_bits else f"within {result.error:.2g}")
        for backend, result in verification.passed.items()
    ]
    rows += [(backend, "cannot run", why) for backend, why in verification.unavailable.items()]
    rows += [(backend, "failed", why) for backend, why in verification.failed.items()]
    print_table(["back end", "test vectors", ""], rows)


def print_deployed(result: "Deployed") -> None:
    print_verification(result.verification)
    say(f"Release {result.release} is live on {result.host} ({result.board}).")
    if result.previous:
        say(f"--rollback goes back to {result.previous}.")
    command = [f"{result.path}/bin/edgessm", "run", f"{result.path}/bundle", "EVENTS"]
    say(f"Next, there: {shlex.join(command)}")
