"""What a tuning has finished, kept on disk so that the next run takes it from there."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from edgessm.bundle import open_bundle
from edgessm.errors import BundleError
from edgessm.files import replacing
from edgessm.signature import Record
from edgessm.workflows.bench import Benchmark
from edgessm.workflows.tuning.variants import Scored, Variant

Note = TypeVar("Note", bound=Record)


@dataclass(frozen=True)
class Notebook:
    """Whatever is missing or damaged reads as not done."""

    folder: Path
    bundle_name: str  # the winner's, since an export names its C functions by it

    def bundle(self, variant: Variant) -> Path:
        return self.folder / variant.name.replace(":", "-") / self.bundle_name

    def score(self, variant: Variant) -> Scored | None:
        scored = _read(self._score_file(variant), Scored)
        try:
            if scored and scored.quality:
                open_bundle(self.bundle(variant))
        except BundleError:
            return None
        return scored

    def note_score(self, variant: Variant, scored: Scored) -> None:
        _write(self._score_file(variant), scored)

    def benchmark(self, variant: Variant, setup: Mapping[str, Any]) -> Benchmark | None:
        return _read(self._benchmark_file(variant, setup), Benchmark)

    def note_benchmark(self, variant: Variant, setup: Mapping[str, Any], result: Benchmark) -> None:
        _write(self._benchmark_file(variant, setup), result)

    def _score_file(self, variant: Variant) -> Path:
        return self.bundle(variant).parent / f"score-{self.bundle_name}.json"

    def _benchmark_file(self, variant: Variant, setup: Mapping[str, Any]) -> Path:
        key = hashlib.sha256(repr((self.bundle_name, sorted(setup.items()))).encode())
        return self.bundle(variant).parent / f"bench-{key.hexdigest()[:16]}.json"


def _read(path: Path, kind: type[Note]) -> Note | None:
    with suppress(FileNotFoundError, ValueError):
        return kind.model_validate_json(path.read_bytes())
    return None


def _write(path: Path, note: Record) -> None:
    with replacing(path) as draft:
        draft.write_text(note.model_dump_json(indent=1), encoding="utf-8")
