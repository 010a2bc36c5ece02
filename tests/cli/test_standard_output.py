"""Standard outputs that cannot take what a command prints."""

import os
import subprocess
import sys
from importlib import metadata


def inspect(bundle, **options):
    return subprocess.run([sys.executable, "-m", "edgessm", "inspect", bundle], **options)


def test_a_closed_pipe_is_not_a_failed_check(int8_bundle):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed:
        done = inspect(int8_bundle, stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_locale_may_lack_the_tables_symbols(int8_bundle):
    done = inspect(int8_bundle, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert done.returncode == 0 and b"latency" in done.stdout


def test_a_bundle_is_inspected_without_torch(int8_bundle):
    script = "import sys; sys.modules['torch'] = None; from edgessm.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", script, "inspect", int8_bundle], capture_output=True
    )
    assert done.returncode == 0 and b"state bytes" in done.stdout


def test_the_version_is_the_packages():
    done = subprocess.run([sys.executable, "-m", "edgessm", "--version"], capture_output=True)
    assert done.stdout.decode().split() == ["edgessm", metadata.version("edgessm")]
