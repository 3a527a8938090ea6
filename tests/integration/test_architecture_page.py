"""docs/architecture.md names its files from the package's folder, which the manual's other tests do not look in."""

import re

from tests.support import ROOT

PACKAGE = ROOT / "src" / "kimi_hf"
PAGE = (ROOT / "docs" / "architecture.md").read_text()


def test_the_files_that_it_names_exist():
    named = set(re.findall(r"`([\w/]+\.py)`", PAGE)) - {"__init__.py"}
    assert len(named) > 30
    assert [name for name in named if not (PACKAGE / name).is_file()] == []
