"""Rules for Triton on Ascend that its compiler does not enforce, checked on a kernel's TTIR."""

import re
from typing import NamedTuple

_VALUE = r"%[\w]+"


class _Operation(NamedTuple):
    line: int
    result: str | None
    name: str
    operands: list[str]
    text: str
    loops: tuple[int, ...]  # the lines of the loops around it


def _parse(ttir):
    """Values get unique names: TTIR reuses them in regions that do not overlap."""
    operations, regions, latest = [], [], {}
    for line, text in enumerate(re.sub(r" loc\(.*", "", row).strip() for row in ttir.splitlines()):
        if text.startswith("}") and regions:
            regions.pop()
        if match := re.match(rf'(?:({_VALUE})(?::\d+)? = )?"?([a-z]+\.[\w.]+)(.*)', text):
            result, name, rest = match.groups()
            operands = [latest.get(value, value) for value in re.findall(_VALUE, rest)]
            if result:
                latest[result] = result = f"{result}@{line}"
            loops = tuple(start for start, is_loop in regions if is_loop)
            operations.append(_Operation(line, result, name, operands, text, loops))
        if text.endswith("{"):
            regions.append((line, "scf.for" in text or "scf.while" in text))
    return operations


def broken_rules(ttir):
    operations = _parse(ttir)
    definitions = {op.result: op for op in operations if op.result}
    from_data, broken = set(), []
    for op in operations:
        if op.name in ("tt.load", "tt.store"):
            mask = op.operands[1:2] if op.name == "tt.load" else op.operands[2:3]
            if from_data.intersection(mask):
                broken.append(f"a mask that depends on data guards nothing: {op.text}")
        is_block = "tensor<" in op.text.rpartition("->")[2]  # a scalar, even a loaded one, gives a prefix mask
        if op.result and is_block and (op.name == "tt.load" or from_data.intersection(op.operands)):
            from_data.add(op.result)

        if op.name == "scf.for" and "!tt.ptr" in op.text:
            broken.append(f"a pointer is advanced in place: {op.text}")
        if re.search(r"[x<]f64\b", op.text):
            broken.append(f"float64: {op.text}")
        if op.name == "tt.dot":
            left = definitions.get(op.operands[0])
            used_later = any(op.operands[0] in later.operands for later in operations if later.line > op.line)
            if left is None or left.loops != op.loops or used_later or op.operands[0] in op.operands[1:]:
                broken.append(f"the left operand may be overwritten, but is needed again: {op.text}")
    return broken
