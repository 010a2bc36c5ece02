"""`edgessm deploy` and `edgessm verify`: a bundle goes live on a device once it passes there."""

import shlex
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from edgessm.bundle import open_bundle
from edgessm.errors import CheckError, EdgessmError, PolicyError
from edgessm.harness.emulation import verify_firmware
from edgessm.harness.remote_call import bundle_files, call_on
from edgessm.report.tables import print_table, say
from edgessm.runtime import BACKENDS, GPU_BACKENDS, open_engine, probe_onnx_runtime, start, vectors
from edgessm.signature import Record
from edgessm.targets.board import Board, find_gpu
from edgessm.targets.gpu import NO_DRIVER
from edgessm.targets.messages import NoAnswerError, Progress, in_own_process
from edgessm.targets.packages import UnavailableError
from edgessm.targets.remote import Remote

HOME_FOLDER = "edgessm-engines"


class Verification(Record):
    passed: dict[str, vectors.Verified]  # by back end
    unavailable: dict[str, str]  # what each of these lacks here
    failed: dict[str, str] = {}  # these lack nothing, but crashed or did not build


class Deployed(Record):
    host: str
    board: Board
    path: str  # on the device: the link to the live release, which has `bundle` and `bin`
    release: str
    previous: str | None  # where a rollback goes
    verification: Verification


def verify(
    bundle: str | PathLike[str], *, backends: Sequence[str] = (), on: str | Remote | None = None
) -> Verification:
    """Build every engine that can run here, and raise `CheckError` if one gives wrong answers.

    The native back end must be able to run, and so must those in `backends`. So must the firmware
    of a bundle for a Cortex-M, under QEMU. With `on`, all this happens on that device.
    """
    if on is not None:
        found = call_on(on, "verify", bundle, lambda stage: None, backends=list(backends))
        return Verification(**found)
    manifest = open_bundle(Path(bundle))
    passed = {"native": vectors.verify(start(Path(bundle), manifest, "native"))}
    if manifest.firmware:
        passed[f"{manifest.target}, emulated"] = verify_firmware(Path(bundle), manifest)
    unavailable: dict[str, str] = {}
    failed: dict[str, str] = {}
    for backend in dict.fromkeys([*backends, *BACKENDS]):
        try:
            if backend not in passed:
                passed[backend] = _verify_in_subprocess(str(bundle), backend)
        except EdgessmError as error:
            if backend in backends or isinstance(error, CheckError):
                raise
            (unavailable if isinstance(error, UnavailableError) else failed)[backend] = str(error)
    return Verification(passed=passed, unavailable=unavailable, failed=failed)


def deploy(
    bundle: str | PathLike[str],
    device: str | Remote,
    *,
    rollback: bool = False,
    folder: str | None = None,
    backends: Sequence[str] = (),
    on_progress: Progress = lambda stage: None,
) -> Deployed:
    """Copy a bundle and the runtime over ssh, verify them on the device, and only then switch.

    `folder` is on the device, and counts from its home folder. The native back end must run there,
    and so must `backends`. A `rollback` verifies the release before the live one and switches to
    it; it takes only the bundle's name.
    """
    remote = Remote.of(device)
    folder = folder or f"{HOME_FOLDER}/{Path(bundle).resolve().name.removesuffix('.edgessm')}"
    job = {
        "job": "rollback" if rollback else "deploy",
        "folder": folder.removeprefix("~/"),
        "backends": list(backends),
    }
    files = {} if rollback else bundle_files(bundle)
    return Deployed(host=remote.host, **remote.do(job, files, on_progress))


def print_verification(verification: Verification) -> None:
    rows = [
        (backend, "passed", "the same bits" if result.same_bits else f"within {result.error:.2g}")
        for backend, result in verification.passed.items()
    ]
    rows += [(backend, "cannot run", why) for backend, why in verification.unavailable.items()]
    rows += [(backend, "failed", why) for backend, why in verification.failed.items()]
    print_table(["back end", "test vectors", ""], rows)


def print_deployed(result: Deployed) -> None:
    print_verification(result.verification)
    say(f"Release {result.release} is live on {result.host} ({result.board}).")
    if result.previous:
        say(f"--rollback goes back to {result.previous}.")
    command = [f"{result.path}/bin/edgessm", "run", f"{result.path}/bundle", "EVENTS"]
    say(f"Next, there: {shlex.join(command)}")


def _verify_in_subprocess(bundle: str, backend: str) -> vectors.Verified:
    """In a process of its own, so that a library that aborts takes only its back end with it."""
    if backend in GPU_BACKENDS and not find_gpu():
        raise UnavailableError(NO_DRIVER)
    try:
        return vectors.Verified(*in_own_process(_verify, bundle, backend))
    except NoAnswerError as error:
        if backend == "onnx":
            probe_onnx_runtime()  # which knows the remedy, if the import is what crashes
        raise EdgessmError(f"The {backend} back end crashed. Use another.\n{error}") from None


def _verify(bundle: str, backend: str) -> vectors.Verified:
    try:
        return vectors.verify(open_engine(bundle, backend))
    except PolicyError as error:
        raise UnavailableError(str(error)) from None
