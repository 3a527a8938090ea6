"""Refuses a transformers that this code cannot run on. Remote code, which pip never sees, imports this first."""

import inspect
import pkgutil
from collections.abc import Iterable
from importlib.metadata import version

from packaging.specifiers import SpecifierSet
from packaging.version import Version

_OLDEST = "5.25.1"
TRANSFORMERS = f">={_OLDEST},<5.28"  # the versions that are tested
_FOUND = version("transformers")


def _refusal(reason: str = "") -> RuntimeError:
    return RuntimeError(
        f"This code needs another transformers than {_FOUND}{reason}. Run `pip install 'transformers{TRANSFORMERS}'`"
    )


def check_signatures(methods: Iterable[tuple[str, str, str]]) -> None:
    """Refuses an untested transformers if a private method, given as owner, name and parameters, has changed in it."""
    if SpecifierSet(TRANSFORMERS).contains(_FOUND, prereleases=True):
        return
    for owner, name, parameters in methods:
        try:
            method = getattr(pkgutil.resolve_name(owner), name)
        except ImportError:  # it needs a package that is not installed, and so cannot be in use
            continue
        except AttributeError:
            raise _refusal(f", which has no `{owner}.{name}`") from None
        if (found := [x for x in inspect.signature(method).parameters if x != "self"]) != parameters.split():
            raise _refusal(f", whose `{owner}.{name}` takes ({', '.join(found)})")


if Version(_FOUND) < Version(_OLDEST):
    raise _refusal()
