"""`edgessm verify`: which back ends reproduce a bundle's test vectors on this machine."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from edgessm.bundle import Manifest, open_bundle
from edgessm.errors import CheckError, EdgessmError
from edgessm.runtime import BACKENDS, Engine, start, vectors
from edgessm.signature import Record


class Verification(Record):
    passed: dict[str, vectors.Verified]  # by back end
    unavailable: dict[str, str]  # why each of the others cannot run here


def verify(bundle: str | PathLike[str], *, backends: Sequence[str] = ()) -> Verification:
    """Build every engine that can run here, and raise `CheckError` if one gives wrong answers.

    The native back end must be able to run, and so must those in `backends`.
    """
    manifest, needed = open_bundle(Path(bundle)), ["native", *backends]
    passed, unavailable = {}, {}
    for backend in dict.fromkeys([*needed, *BACKENDS]):
        try:
            engine = _start(Path(bundle), manifest, backend)
        except EdgessmError as error:
            if backend in needed or isinstance(error, CheckError):
                raise
            unavailable[backend] = str(error)
        else:
            passed[backend] = vectors.verify(engine)
    return Verification(passed=passed, unavailable=unavailable)


def _start(folder: Path, manifest: Manifest, backend: str) -> Engine:
    try:
        return start(folder, manifest, backend)
    except ImportError as error:  # installed, but for another system
        raise EdgessmError(
            f"The {backend} back end does not load: {error}. Reinstall it."
        ) from None
