"""The header that ties a weights file or a saved session to its model, and shows damage."""

import struct
import zlib
from collections.abc import Iterable
from typing import Any

from edgessm.errors import BundleError

WEIGHTS_TAG = b"EDGESSMW"
SESSION_TAG = b"EDGESSMS"
FORMAT_VERSION = 1
SEAL = struct.Struct("<8sI16sI")  # tag, format version, fingerprint, Adler-32 of the contents


def seal(tag: bytes, fingerprint: str, contents: Iterable[Any]) -> bytes:
    """The header for `contents`, which are buffers of bytes."""
    checksum = zlib.adler32(b"")
    for chunk in contents:
        checksum = zlib.adler32(chunk, checksum)
    return SEAL.pack(tag, FORMAT_VERSION, bytes.fromhex(fingerprint), checksum)


def pack_session(fingerprint: str, state: bytes) -> bytes:
    return seal(SESSION_TAG, fingerprint, [state]) + state


def unpack_session(fingerprint: str, saved: bytes, state_bytes: int) -> bytes:
    """The state in a saved session, which must be whole and of this model."""
    if not isinstance(saved, bytes | bytearray | memoryview):
        raise BundleError(f"A saved session is bytes, not {type(saved).__name__}.")
    saved = bytes(saved)
    if len(saved) < SEAL.size or not saved.startswith(SESSION_TAG):
        raise BundleError("This is not a saved session. Pass the bytes that session.save() gave.")
    _, version, owner, checksum = SEAL.unpack_from(saved)
    state = saved[SEAL.size :]
    if version > FORMAT_VERSION:
        raise BundleError(f"The saved session has the newer format {version}. Upgrade edgessm.")
    if owner.hex() != fingerprint:
        raise BundleError(
            "The saved session belongs to another model, or to another export of this one. "
            "Resume it with the bundle that saved it, or start a new session."
        )
    if version != FORMAT_VERSION or len(state) != state_bytes or zlib.adler32(state) != checksum:
        raise BundleError("The saved session is damaged or cut short. Start a new session.")
    return state
