"""Makes other people's text safe to print."""

import re

# A terminal would obey the control characters, and a lone surrogate cannot be written at all.
_UNPRINTABLE = re.compile(r"\r(?!\n)|[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: object) -> str:
    """Control characters other than tabs and line ends are spelt out, as Python spells them."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))
