import os
import re
from pathlib import Path

import transformers.testing_utils


def pytest_configure(config):
    """Declares the markers that transformers' tests use."""
    if folder := os.environ.get("KIMI_HF_TRANSFORMERS_SOURCE"):
        files = (*Path(folder, "tests").glob("*.py"), Path(transformers.testing_utils.__file__))
        for name in {"slow"} | {
            name for file in files for name in re.findall(r"\bmark\.(\w+)", file.read_text("utf-8"))
        }:
            config.addinivalue_line("markers", name)
