"""Sizes as people write them."""

import re

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?)B|B?)", re.IGNORECASE)


def parse_size(size: int | float | str, what: str) -> int:
    """Bytes, from a number or a string such as "64GiB" or "1.5TB". `what` names the setting in the error."""
    if not (match := _SIZE.fullmatch(str(size).strip())):
        raise ValueError(f'{what} is {size!r}; it must be a number of bytes, or a size such as "64GiB"')
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " KMGT".index((prefix or " ").upper()))


def format_size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**power:,.1f} {'KMG'[power - 1]}iB" if power else f"{size:.0f} B"
