"""`edgessm deploy`: put a bundle on a device, and make it live once it passes there."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from edgessm.signature import Record
from edgessm.targets.board import Board
from edgessm.targets.messages import Progress
from edgessm.targets.remote import Remote
from edgessm.workflows.remote_call import bundle_files
from edgessm.workflows.verify import Verification

HOME_FOLDER = "edgessm-engines"


class Deployed(Record):
    host: str
    board: Board
    path: str  # on the device: the link to the live release, which has `bundle` and `bin`
    release: str
    previous: str | None  # where a rollback goes
    verification: Verification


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
