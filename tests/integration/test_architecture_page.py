"""docs/architecture.md names its files from the package's folder, which the manual's other tests do not look in."""

import re

from tests.support import ROOT

PACKAGE = ROOT / "src" / "kimi_hf"
PAGE = (ROOT / "docs" / "architecture.md").read_text()


def test_the_files_that_it_names_exist():
    named = set(re.findall(r"`([\w/]+\.py)`", PAGE)) - {"__init__.py"}
    assert len(named) > 30
    assert [name for name in named if not (PACKAGE / name).is_file()] == []


def test_it_names_each_file_that_wraps_another_library():
    patches = PAGE.partition("## Patches of other libraries")[2].partition("\n## ")[0]
    wrapping = [x for x in PACKAGE.rglob("*.py") if re.search(r"\b(wrap_once|_wrap|_wrap_peft)\(", x.read_text())]
    assert wrapping
    assert [x for x in wrapping if f"`{x.relative_to(PACKAGE).as_posix()}`" not in patches] == []
