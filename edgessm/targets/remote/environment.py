"""A Python that can run bundles, without torch and without touching the system's packages."""

import hashlib
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from edgessm.errors import EdgessmError
from edgessm.targets.board import find_gpu
from edgessm.targets.messages import Progress, last_lines
from edgessm.targets.packages import (
    gpu_requirements,
    keeping_numpy,
    requirements,
    unmet_requirements,
)
from edgessm.targets.remote.releases import locked


def prepare_python(on_progress: Progress) -> Path:
    """This interpreter if it has what it takes, or else that of an environment made once."""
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
    """The CPU's back ends run without it, and the check reports those that cannot."""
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
    """It sees the system's packages, since JetPack's TensorRT is installed nowhere else."""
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
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise EdgessmError(f"{failure}\n{last_lines(done.stderr or done.stdout)}")
