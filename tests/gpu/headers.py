import os
import platform
from pathlib import Path

import pytest


def tensorrt_headers():
    """The folder of TensorRT's headers. Without them, the test is skipped."""
    named = os.environ.get("TENSORRT_INCLUDE_DIR")
    for folder in (
        [named] if named else [f"/usr/include/{platform.machine()}-linux-gnu", "/usr/include"]
    ):
        if Path(folder, "NvInferRuntime.h").is_file():
            return Path(folder)
    pytest.skip("TensorRT's headers are not installed, or TENSORRT_INCLUDE_DIR does not name them")
