"""The folder that an export writes, and its manifest."""

from edgessm.bundle.folder import drafting, is_bundle, open_bundle, resembles_bundle, write_manifest
from edgessm.bundle.manifest import Manifest

__all__ = ["Manifest", "drafting", "is_bundle", "open_bundle", "resembles_bundle", "write_manifest"]
