"""Refuses a transformers whose private names may differ. Remote code, which pip never sees, imports this first."""

from importlib.metadata import version

from packaging.specifiers import SpecifierSet

TRANSFORMERS = ">=5.27.1,<5.28"

if not SpecifierSet(TRANSFORMERS).contains(_found := version("transformers"), prereleases=True):
    raise RuntimeError(
        f"This code needs another transformers than {_found}. Run `pip install 'transformers{TRANSFORMERS}'`"
    )
