"""How much a file may hold or describe. docs/limits.md states these figures."""

from edgessm.errors import DataError

MAX_EVENT_FILE_BYTES = 4 * 2**30
MAX_LINE_BYTES = 16 * 2**20
MAX_COLUMNS = 2**16
MAX_DEPTH = 100
# Event files shrink about 4 to 30 times. A small one may do better, and then does no harm.
MAX_EXPANSION = 200
HARMLESS_BYTES = 64 * 2**20


def most_unpacked_bytes(packed_bytes: int) -> int:
    return max(HARMLESS_BYTES, MAX_EXPANSION * packed_bytes)


def check_size(size_bytes: int, name: str, packed_bytes: int | None = None) -> None:
    """Refuse events that are too large, in themselves or for the file that they are packed in."""
    if packed_bytes is not None and size_bytes > most_unpacked_bytes(packed_bytes):
        raise DataError(
            f"{name} expands to more than {MAX_EXPANSION} times its size. "
            "If that is as it should be, save it as a plain CSV file with every row complete."
        )
    if size_bytes > MAX_EVENT_FILE_BYTES:
        most = MAX_EVENT_FILE_BYTES >> 30
        raise DataError(f"{name} holds more than {most} GiB. Split it into parts.")


def check_columns(count: int, name: str) -> None:
    if count > MAX_COLUMNS:
        raise DataError(
            f"{name} has {count:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Give each event a row of its own, and leave out the columns that are not needed."
        )
