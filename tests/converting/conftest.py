from tests.formats.conftest import checkpoint  # noqa: F401
