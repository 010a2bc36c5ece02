"""`cuda/launches.json`: how to call a bundle's CUDA kernels."""

from pathlib import Path

from edgessm.bundle.manifest import CUDA_PROJECT, Manifest
from edgessm.errors import BundleError
from edgessm.signature import Record

LAUNCHES = f"{CUDA_PROJECT}/launches.json"
KERNELS = f"{CUDA_PROJECT}/kernels.cu"
RESTART = "restart"  # an input of `step`: if it is 1, the state starts afresh at this event

PLUGIN, PLUGIN_VERSION = "EdgessmStep", "1"
PLUGIN_STATE = "all"  # the plugin's graphs have the whole state in `state.all` and `next.all`


class Launch(Record):
    kernel: str
    blocks: int  # for each stream


class EntryLaunches(Record):
    """An entry point. With one launch, that kernel takes any number of events; else one."""

    launches: tuple[Launch, ...]
    inputs: dict[str, int]  # where each starts within an event, in 32-bit words
    event_words: int
    output_words: int
    scratch_bytes: int  # of device memory for each stream


class Launches(Record):
    block_threads: int
    weights_at: int  # where the weights start within their file, in bytes
    state_words: int  # from one stream's state to the next's
    entries: dict[str, EntryLaunches]


def read_launches(folder: Path) -> Launches:
    if not (folder / LAUNCHES).is_file():
        raise BundleError(f"{folder} has no CUDA sources. Export it anew.")
    return Launches.model_validate_json((folder / LAUNCHES).read_bytes())


def plugin_namespace(manifest: Manifest) -> str:
    """Each model has its own, so that one process can load the libraries of several."""
    return f"edgessm_{manifest.fingerprint}"


def plugin_graph(entry: str) -> str:
    return f"{entry}.plugin.onnx"
