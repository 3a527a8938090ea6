"""Makes what a record or a file's name holds safe to print."""

import re

TERMINAL_CODES = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them


def escaped(text: object) -> str:
    """Spells out control characters, and halves of a surrogate pair, as Python does."""
    spelt = TERMINAL_CODES.sub(lambda match: repr(match[0])[1:-1], str(text))
    return spelt.encode(errors="backslashreplace").decode()
