"""Finds two faults that compilers leave in Hopper kernels. Whether a result then differs is a matter of chance."""

import re

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+ )?(.*?)\s*;")
_PARTS = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+ )?(\S+) *(.*?)\s*;")
_WRITE = re.compile(r"(?!ST|LDGSTS)(\S+) (?:P\w+, )?R(\d+)")


def races(disassembly):
    """The instructions that write to registers which a matrix product of the same loop may still be reading.

    Such a product runs on after its instruction, and no hardware guards its left operand.
    """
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
            written = range(int(write[2]), int(write[2]) + _width(write[1]))
            if any(register in group for register in written for group in groups):
                yield text


def _width(operation):
    return 4 if re.search(r"\.128|88\.4", operation) else 2 if re.search(r"\.64|WIDE|88\.2|CS2R$", operation) else 1


def broken_descriptors(disassembly):
    """The products whose descriptor of shared memory has an upper word that is not one constant on every path.

    CUDA 12.8's assembler computes one from a stale register when two operands of different layouts share an address.
    """
    code = {int(address, 16): line for address, *line in _PARTS.findall(disassembly)}
    targets = {int(operands.split()[-1], 16) for _, operation, operands in code.values() if operation[:3] == "BRA"}
    entering, waiting, broken = {0: {}}, {0}, {}

    def go_to(address, values):
        known = dict(values.items() & entering.get(address, values).items())
        if known != entering.get(address):
            entering[address] = known
            waiting.add(address)

    while waiting:
        waiting.remove(address := min(waiting))
        values = dict(entering[address])
        while address in code:
            guard, operation, operands = code[address]
            if descriptor := re.search(r"(, R\d+)?, gdesc\[UR(\d+)", operands):
                words = [values.get(f"UR{int(descriptor[2]) + at}") for at in ((3,) if descriptor[1] else (1, 3))]
                broken[address] = not all(isinstance(word, int) and not word & 0x3FFFC000 for word in words)
            elif operation[:3] == "BRA":
                go_to(int(operands.split()[-1], 16), values)
            else:
                _follow(values, address, guard, operation, operands)
            if operation in ("BRA", "EXIT") and not guard and "," not in operands:
                break
            if (address := address + 16) in targets:
                go_to(address, values)
                break
    return [code[address][2] for address, found in broken.items() if found]


def _follow(values, address, guard, operation, operands):
    """A value is a number, or the set of those that were combined by exclusive or, which is how registers are swapped.

    No carry reaches an upper word.
    """
    if spill := re.fullmatch(r"(?:(R\d+), )?\[R1(?:\+(\w+))?\](?:, (R\d+))?", operands.replace(".reuse", "")):
        for offset in range(_width(operation)):
            register, slot = f"R{int((spill[1] or spill[3])[1:]) + offset}", int(spill[2] or "0", 16) + 4 * offset
            source, target = (slot, register) if spill[1] else (register, slot)
            values[target] = values.get(source) or frozenset({(address, offset)})
        return
    names = re.findall(r"(?<![\w\[])(?:U?R\d+|[US]?RZ|-?0x\w+)", operands)
    if not names or "SETP" in operation or operands[0] == "[" or not (target := re.fullmatch(r"(U?R)(\d+)", names[0])):
        return
    kind, results = operation.removeprefix("U"), [None] * _width(operation)
    inputs = [0 if x[-1] == "Z" else int(x, 16) if "x" in x else values.get(x) for x in names[1:]]
    constant = all(isinstance(x, int) for x in inputs)
    if kind in ("MOV", "R2UR", "CS2R") and inputs:
        results = inputs[:1] * len(results)
    elif kind == "IADD3.64" and names[1] != "URZ":
        results[1] = values.get(f"UR{int(names[1][2:]) + 1}")
    elif kind == "IADD3.X" and constant:
        results = [sum(inputs) % 2**32]
    elif kind in ("IMAD.U32", "IMAD.MOV.U32", "IMAD.X") and constant and len(inputs) == 3:
        results = [(inputs[0] * inputs[1] + inputs[2]) % 2**32]
    elif kind == "LOP3.LUT" and inputs[2:] == [0, 0x3C]:
        for name in names[1:3]:
            values.setdefault(name, frozenset({(address, name)}))
        left, right = (values[x] if isinstance(values[x], frozenset) else {values[x]} for x in names[1:3])
        results = [x if len(both := frozenset(left ^ right)) == 1 and isinstance(x := min(both), int) else both]
    for offset, result in enumerate(results):
        name = f"{target[1]}{int(target[2]) + offset}"
        if result is None or (guard and values.get(name) != result):
            values.pop(name, None)
        else:
            values[name] = result
