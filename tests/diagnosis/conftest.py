import json

import pytest

from tests.diagnosis.planted import golden_fingerprint


@pytest.fixture(scope="session")
def fingerprint(tmp_path_factory):
    (file := tmp_path_factory.mktemp("golden") / "fingerprint.json").write_text(json.dumps(golden_fingerprint()))
    return file
