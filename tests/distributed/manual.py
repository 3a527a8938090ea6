"""The samples in docs/parallelism.md, on two ranks and the model that tuning.py writes."""

import contextlib
import re
from unittest import mock

from peft import LoraConfig, get_peft_model

from tests.support import ROOT


def run_samples(folder):
    names = {"LoraConfig": LoraConfig, "get_peft_model": get_peft_model}
    with contextlib.chdir(folder), mock.patch("sys.argv", ["run.py", str(folder / "to tune")]):
        for sample in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "parallelism.md").read_text(), re.DOTALL):
            sample = sample.replace("dist.destroy_process_group()", "")  # the other scenarios share it
            exec(sample.replace("_size=16", "_size=2").replace("max_new_tokens=64", "max_new_tokens=2"), names)
    return names["tokens"].tolist()


def scenarios(size, folder):
    if size == 2:
        yield "the manual", lambda: run_samples(folder)
