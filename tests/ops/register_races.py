"""Finds, in a compiled Hopper kernel, writes to registers that a matrix product may still be reading.

Such a product runs on after its instruction, and no hardware guards its left operand. The result is then wrong or not
by a matter of timing, so comparing results is no test.
"""

import re

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+ )?(.*?)\s*;")
_WRITE = re.compile(r"(?!ST|LDGSTS)(\S+) (?:P\w+, )?R(\d+)")


def races(disassembly):
    """The instructions of the innermost loops with products that make such a write."""
    code = {int(address, 16): text for address, text in _INSTRUCTION.findall(disassembly)}
    jumps = ((re.match(r"BRA.*0x(\w+)", text), end) for end, text in code.items())
    loops = [range(int(jump[1], 16), end + 1, 16) for jump, end in jumps if jump]
    loops = [loop for loop in loops if any(code[address].startswith("HGMMA") for address in loop)]
    innermost = [loop for loop in loops if not any(len(other) < len(loop) and other[0] in loop for other in loops)]
    return [text for loop in innermost for text in _races_in([code[address] for address in loop] * 2)]


def _races_in(instructions):
    groups = [set()]  # the registers that each group of running products reads; the last group is still open
    for text in instructions:
        if text.startswith("HGMMA"):
            if operand := re.match(r"\S+ R\d+, R(\d+),", text):
                groups[-1].update(range(int(operand[1]), int(operand[1]) + 4))
            if "gsb0" in text:
                groups.append(set())
        elif text.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(text.split(",")[-1], 16) :]
        elif write := _WRITE.match(text):
            width = 4 if re.search(r"\.128|88\.4", write[1]) else 2 if re.search(r"\.64|WIDE|88\.2", write[1]) else 1
            if any(int(write[2]) + offset in group for offset in range(width) for group in groups):
                yield text
