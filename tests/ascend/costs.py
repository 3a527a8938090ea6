"""What the recorded counts mean in seconds. All of it is an estimate: nothing here was timed on a device."""

import csv
import io
from collections import defaultdict
from pathlib import Path

RECORDED = Path(__file__).with_name("counts.csv")
CLOCK, BANDWIDTH = 1.8e9, 1.4e12
START = 24  # cycles for a vector instruction, by the cost model in Huawei's pto-isa. A scalar access is given as many.
CUBE = 4096  # multiply-adds in a cycle
LAUNCH = 3e-6  # within a graph. It is a guess.


def read_counts(text):
    """Each launch's counts, by chip and call."""
    launches = defaultdict(list)
    for row in csv.DictReader(io.StringIO(text)):
        launches[row.pop("chip"), row.pop("call")].append({k: v if k == "kernel" else int(v) for k, v in row.items()})
    return dict(launches)


COUNTS = read_counts(RECORDED.read_text())


def total(chip, call, field):
    return sum(launch[field] for launch in COUNTS[chip, call])


def seconds(chip, call, launching=LAUNCH):
    """Each launch takes as long as its busiest vector core, its busiest cube core, or its bytes."""

    def of(launch):
        vector = launch["cycles"] + START * (launch["instructions"] + launch["scalars"])
        return max(vector / CLOCK, launch["multiply_adds"] / CUBE / CLOCK, launch["bytes"] / BANDWIDTH)

    return sum(launching + of(launch) for launch in COUNTS[chip, call])
