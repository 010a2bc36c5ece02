"""The device's side of `Remote`: its jobs, and the Python environment that they run in.

This runs before anything is installed, so it imports only the standard library.
"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from edgessm.errors import CheckError, EdgessmError
from edgessm.targets.board import find_gpu, identify_board
from edgessm.targets.messages import NoAnswerError, Progress, answer, ask, last_lines, tell
from edgessm.targets.packages import (
    gpu_requirements,
    keeping_numpy,
    requirements,
    unmet_requirements,
)
from edgessm.targets.remote.releases import Releases, locked, open_releases, previous_of

_WORKER = "edgessm.harness.remote_call"
_CHECK_FAILED, _BAD_INPUT = 1, 2  # exit statuses of `edgessm`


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
    command = [str(prepare_python(tell)), "-m", _WORKER, function]
    text = json.dumps(arguments).encode()
    variables = os.environ | {"PYTHONPATH": str(inbox / "runtime")}
    return ask(command, lambda pipe: pipe.write(text), tell, cwd=inbox, env=variables)


def _verify(release: Path, backends: list[str], releases: Releases) -> Any:
    """Replay the test vectors just as the release will be used: by its own runtime, in place.

    An earlier release holds an earlier edgessm, so this relies only on the documented command line.
    """
    live = releases.live
    outcome = f"Release {live.name} is still live." if live else "Nothing is live."
    command = [release / "bin/edgessm", "verify", release / "bundle", "--json"]
    tell("building the engines and replaying the test vectors")
    done = _capture([*command, *(f"--backend={name}" for name in backends)], cwd=release)
    if done.returncode == _BAD_INPUT:
        raise EdgessmError(f"{done.stderr.split('edgessm: ', 1)[-1].strip()} {outcome}")
    results = [line for line in done.stdout.split("\n") if line.startswith("{")]
    if not results or done.returncode not in (0, _CHECK_FAILED):
        cause = NoAnswerError(done.returncode, done.stderr)
        raise CheckError(f"The check crashed. {outcome}\n{cause}")
    verification = json.loads(results[-1])
    if done.returncode == _CHECK_FAILED:
        raise CheckError(f"{verification['reason']} {outcome}")
    tell(f"switching to release {release.name}")  # fails if nobody is listening any more
    return verification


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


def prepare_python(on_progress: Progress) -> Path:
    """This interpreter if it has the runtime's packages, or else a virtual environment's."""
    if not (unmet := unmet_requirements()):
        return Path(sys.executable)
    # Live releases use an environment, so other requirements get another one.
    facts = (sys.executable, sys.version, requirements(), keeping_numpy(unmet))
    key = hashlib.sha256(repr(facts).encode())
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    folder = data / "edgessm/environments" / key.hexdigest()[:12]
    python, complete = folder / "bin/python", folder / "complete"
    with locked(folder.with_suffix(".lock")):
        if not complete.exists():
            on_progress(f"installing the runtime in {folder}")
            _create(folder)
            _install(python, unmet)
            complete.touch()
        if (gpu := find_gpu()) and (for_gpu := gpu_requirements(gpu.cuda_major)):
            _add_if_possible(folder, for_gpu, on_progress)
            if find_spec("tensorrt"):  # one that refuses int8 weights needs its graphs rewritten
                _add_if_possible(folder, ["onnx"], on_progress)
    return python


def _add_if_possible(folder: Path, packages: Sequence[str], on_progress: Progress) -> None:
    """The CPU's back ends run without these packages. The check reports those that cannot."""
    names = " and ".join(packages)
    if (installed := folder / f"complete-{names}").exists():
        return
    on_progress(f"installing {names}")
    try:
        _install(folder / "bin/python", packages)
    except EdgessmError:
        on_progress(f"pip could not install {names}; going on without it")
    else:
        installed.touch()


def _create(folder: Path) -> None:
    """With the system's packages, since JetPack's TensorRT is installed nowhere else."""
    options = ["--clear", "--system-site-packages"]
    # Ubuntu ships pip and ensurepip in separate packages. Either will do.
    if find_spec("pip") and sys.prefix == sys.base_prefix:
        options.append("--without-pip")
    _run(
        [sys.executable, "-m", "venv", *options, folder],
        "A virtual environment could not be made. Run `sudo apt install python3-venv` there.",
    )


def _install(python: Path, packages: Sequence[str]) -> None:
    packages = keeping_numpy(packages)
    _run(
        [python, "-m", "pip", "install", "--quiet", "--no-input", "--prefer-binary", *packages],
        "pip could not install the runtime. Give the device a network, or prepare an environment "
        f"with {shlex.join(packages)} there and name it with --python.",
    )


def _run(command: list[str | Path], failure: str) -> None:
    if (done := _capture(command)).returncode:
        raise EdgessmError(f"{failure}\n{last_lines(done.stderr or done.stdout)}")


def _capture(command: list[Any], cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=cwd)
