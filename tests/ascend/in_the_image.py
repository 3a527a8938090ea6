"""Fine-tunes the toy and serves the result, in an environment that has only `kimi-hf[train,serve]` beside the pins of
vllm-ascend's image. `.ci/run` makes that environment, and runs `python -m tests.ascend.in_the_image` in it."""

import json
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.serving.servers import serving

PINS = {"numpy": "1.26.4", "scipy": "1.13.1", "torch": "2.10.0"}  # triton-ascend and torch_npu need these
QUESTION, ANSWER = {"role": "user", "content": "What is in the picture?"}, "It is red."

if __name__ == "__main__":
    assert {name: version(name).partition("+")[0] for name in PINS} == PINS, "installing has replaced one of these"
    with tempfile.TemporaryDirectory() as folder:
        record = {"messages": [QUESTION, {"role": "assistant", "content": ANSWER}]}
        Path(folder, "train.jsonl").write_text(f"{json.dumps(record)}\n" * 4)
        files = "--model", MODEL_FOLDER, "--train_file", "train.jsonl", "--output_dir", "tuned"
        options = "--thinking", "false", "--max_steps", "30", "--learning_rate", "6e-3", "--dtype", "float32"
        options += "--gradient_accumulation_steps", "1"
        subprocess.run([sys.executable, "-m", "kimi_hf", "finetune", *files, *options], cwd=folder, check=True)
        with serving(MODEL_FOLDER, "--adapter", Path(folder, "tuned")) as server:
            request = {"messages": [QUESTION], "temperature": 0, "max_tokens": 20, "reasoning_effort": "none"}
            status, reply = server.send(request)
    assert (status, reply["choices"][0]["message"]["content"]) == (200, ANSWER), reply
