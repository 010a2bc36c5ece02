import pytest

from edgessm.data import Columns, read_events


@pytest.fixture
def write(tmp_path):
    def write(content, name="events.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read(write):
    """Save some content under a name, and read it with the given options."""
    return lambda content, name="events.csv", **options: read_events(
        write(content, name), Columns(**options)
    )
