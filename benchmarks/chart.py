"""Draws a benchmark's results: python -m benchmarks.chart benchmark.json docs/benchmarks.png"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("results", type=Path)
parser.add_argument("picture", type=Path)
arguments = parser.parse_args()

report = json.loads(arguments.results.read_text())
rows = [row for row in report["rows"] if row["unit"] == "ms" and row["floor"] and row["limit"]]
figure, axes = plt.subplots(figsize=(8, 1.4 + 0.33 * len(rows)), layout="constrained")
names = [row["name"] for row in rows]
colours = ["#3b75af" if row["verdict"] == "met" else "#c44e52" for row in rows]
axes.barh(names, [row["value"] / row["floor"] - 1 for row in rows], left=1, color=colours, label="kimi-hf")
for key, marker, label in (("limit", "|", "target"), ("peer_value", "x", "fastest peer")):
    marked = [row for row in rows if row[key] and (key == "limit" or "estimate" not in row["peer"])]
    ratios = [row[key] / row["floor"] for row in marked]
    axes.plot(ratios, [row["name"] for row in marked], marker, color="black", markersize=9, label=label)
axes.set(xscale="log", xlim=(1, None), xlabel="time as a multiple of the floor", title=report["device"])
axes.set_xticks(ticks := [1, 1.5, 2, 3, 5, 10, 20], map(str, ticks))
axes.minorticks_off()
axes.invert_yaxis()
axes.legend(loc="lower right")
figure.savefig(arguments.picture, dpi=110)
