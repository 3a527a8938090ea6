"""Run as a module: what stock transformers, and then the saved remote code, make of checkpoints."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.models.relatives.behaviour import behaviour, probed, token_ids

sys.modules["kimi_hf"] = None  # importing it now fails
root, found = Path(sys.argv[1]), {}

for folder in (root / "written").iterdir():
    model = AutoModelForImageTextToText.from_pretrained(folder)
    found[folder.name] = behaviour(model, folder.name if folder.name in ("k25", "dots") else None)
    assert type(model).__module__.startswith("transformers.")
    if folder.name == "k25":
        model.save_pretrained(root / "k25 saved by stock")
    found[folder.name, "probed"] = probed(model)

with torch.no_grad():
    for name, remote in (("k25", False), ("dots", False), ("dots whole", False), ("k25", True), ("dots whole", True)):
        auto = AutoModelForCausalLM if remote or name == "dots" else AutoModelForImageTextToText
        model = auto.from_pretrained(root / "saved" / name, trust_remote_code=remote)
        found[name, remote] = type(model).__module__, model(token_ids(1, 30)).logits
torch.save(found, root / "found")
