"""What a tuning has finished, kept on disk so that the next run takes it from there."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgessm.bundle import open_bundle
from edgessm.errors import BundleError
from edgessm.workflows.bench import Benchmark
from edgessm.workflows.notes import read_note, write_note
from edgessm.workflows.tuning.variants import Scored, Variant


@dataclass(frozen=True)
class Notebook:
    """Whatever is missing or damaged reads as not done."""

    folder: Path
    bundle_name: str  # the winner's, since an export names its C functions by it

    def bundle(self, variant: Variant) -> Path:
        return self.folder / variant.name.replace(":", "-") / self.bundle_name

    def score(self, variant: Variant) -> Scored | None:
        scored = read_note(self._score_file(variant), Scored)
        try:
            if scored and scored.quality:
                open_bundle(self.bundle(variant))
        except BundleError:
            return None
        return scored

    def note_score(self, variant: Variant, scored: Scored) -> None:
        write_note(self._score_file(variant), scored)

    def benchmark(self, variant: Variant, setup: Mapping[str, Any]) -> Benchmark | None:
        return read_note(self._benchmark_file(variant, setup), Benchmark)

    def note_benchmark(self, variant: Variant, setup: Mapping[str, Any], result: Benchmark) -> None:
        write_note(self._benchmark_file(variant, setup), result)

    def _score_file(self, variant: Variant) -> Path:
        return self.bundle(variant).parent / f"score-{self.bundle_name}.json"

    def _benchmark_file(self, variant: Variant, setup: Mapping[str, Any]) -> Path:
        key = hashlib.sha256(repr((self.bundle_name, sorted(setup.items()))).encode())
        return self.bundle(variant).parent / f"bench-{key.hexdigest()[:16]}.json"
