"""The jobs that a device does for `Remote`. They need only the standard library."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from edgessm.errors import CheckError, EdgessmError
from edgessm.targets.board import identify_board
from edgessm.targets.messages import NoAnswerError, answer, ask, tell
from edgessm.targets.remote.environment import prepare_python
from edgessm.targets.remote.releases import Releases, open_releases, previous_of

_WORKER = "edgessm.harness.remote_call"


def work(inbox: Path) -> None:
    job = json.loads((inbox / "job.json").read_text())
    do: Any = {"deploy": _deploy, "rollback": _roll_back, "call": _call}[job.pop("job")]
    tell(f"found {identify_board()}")
    answer(lambda: do(inbox, **job))


def _deploy(inbox: Path, folder: str, backends: list[str]) -> dict[str, Any]:
    with open_releases(Path.home() / folder) as releases:
        with releases.adding(inbox, prepare_python(tell)) as release:
            verification = _verify(release, backends, releases)
        return _describe(releases, verification)


def _roll_back(inbox: Path, folder: str, backends: list[str]) -> dict[str, Any]:
    path = Path.home() / folder
    if not Releases(path).live:
        raise EdgessmError(f"Nothing is deployed in {path}. Check the bundle's name and --folder.")
    with open_releases(path) as releases:
        assert releases.live
        if not (previous := previous_of(releases.live)):
            raise EdgessmError(f"{path} has no release before {releases.live.name}.")
        verification = _verify(previous, backends, releases)
        releases.switch_to(previous)
        return _describe(releases, verification)


def _call(inbox: Path, function: str, arguments: dict[str, Any]) -> Any:
    variables = os.environ | {"PYTHONPATH": str(inbox / "runtime")}
    return _ask_worker(prepare_python(tell), function, arguments, cwd=inbox, env=variables)


def _verify(release: Path, backends: list[str], releases: Releases) -> Any:
    """Replay the test vectors just as the release will be used: by its own runtime, in place."""
    outcome = (
        f"Release {releases.live.name} is still live." if releases.live else "Nothing is live."
    )
    arguments = {"bundle": str(release / "bundle"), "backends": backends}
    tell("building the engines and replaying the test vectors")
    try:
        verification = _ask_worker(release / "bin/python", "verify", arguments, cwd=release)
    except NoAnswerError as error:
        raise CheckError(f"The check crashed. {outcome}\n{error}") from None
    except EdgessmError as error:
        raise type(error)(f"{error} {outcome}") from None
    tell(f"switching to release {release.name}")  # fails if nobody is listening any more
    return verification


def _ask_worker(python: Path, function: str, arguments: dict[str, Any], **options: Any) -> Any:
    text = json.dumps(arguments).encode()
    return ask([python, "-m", _WORKER, function], lambda pipe: pipe.write(text), tell, **options)


def _describe(releases: Releases, verification: Any) -> dict[str, Any]:
    assert releases.live
    previous = previous_of(releases.live)
    return {
        "board": asdict(identify_board()),
        "path": str(releases.current),
        "release": releases.live.name,
        "previous": previous and previous.name,
        "verification": verification,
    }
