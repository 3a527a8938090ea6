"""Writes the files that a release's users would have stored, with that release's own code, into an archive.

    git worktree add ../release 7eb3877 && python ../release/hub_kernels/build.py
    python tests/releases/record.py ../release tests/releases/0.1.0.tar.xz

That is format version 1. Version 2 is commit c4019d8, and its archive is tests/releases/version-2.tar.xz.
version-2-ranks.tar.xz has that commit's runs of full tuning under `tp_size`.
An archive is never written again: it stands for files that users hold.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import chdir
from pathlib import Path

TRAINING = {"model": "saved", "train_file": "train.jsonl", "lora_rank": 1, "lora_experts": "all", "thinking": False}
TRAINING |= {"max_steps": 2, "save_steps": 1, "learning_rate": 0.1, "adam_epsilon": 0.01, "dtype": "float32"}
TRAINING |= {"lr_scheduler_type": "constant", "use_cpu": True, "bf16": False}
# Version 2's runs leave `thinking` as it is by default, and their records have what later releases read otherwise.
COMMAND = "finetune --model saved --train_file data.parquet --lora_rank 1 --lora_experts all --max_length 400"
COMMAND += " --max_steps 8 --save_steps 4 --learning_rate 0.03 --adam_epsilon 0.01 --dtype float32 --use_cpu"
COMMAND += " --bf16 false"
RUNS = {"one rank": [], "two ranks": ["--devices", "2"]}
# Under `tp_size`, version 2 left the latent projections whole, and without `ep_size` the experts.
FULL = {key: value for key, value in TRAINING.items() if not key.startswith("lora")} | {"model": "floats", "full": True}
FULL_RUNS = {2: {"tp_size": 2, "ep_size": 2}, 4: {"tp_size": 2}}  # by the number of ranks
SIZES = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 32, "routed_expert_hidden_size": 32}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_experts": 16, "q_lora_rank": 16, "kv_lora_rank": 16}
LOOPBACK = "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"
VISION = {"vt_hidden_size": 16, "vt_intermediate_size": 16, "vt_num_attention_heads": 1, "vt_num_hidden_layers": 1}


def write_models():
    import torch
    from peft import LoraConfig, get_peft_model
    from safetensors.torch import save_file

    import kimi_hf
    from kimi_hf.demo.pictures import MODEL_FOLDER
    from tests.support import randomize

    settings = json.loads((MODEL_FOLDER / "config.json").read_text())
    settings["text_config"] |= SIZES
    settings["text_config"]["linear_attn_config"] |= {"num_heads": 2, "kda_layers": [1], "full_attn_layers": [2]}
    settings["vision_config"] |= VISION
    randomize(kimi_hf.KimiK3ForConditionalGeneration(kimi_hf.KimiK3Config(**settings))).save_pretrained("saved")
    kimi_hf.KimiK3Processor.from_pretrained(MODEL_FOLDER).save_pretrained("saved")

    model, ids = kimi_hf.KimiK3ForConditionalGeneration.from_pretrained("saved", dtype="float32"), torch.arange(4)[None]
    outputs = {"ids": ids, "logits": model(ids).logits.detach()}
    config = LoraConfig(target_modules="all-linear", r=1, init_lora_weights=False, lora_alpha=0.5)
    model = get_peft_model(model, kimi_hf.prepare_lora(model, config))
    model.save_pretrained("adapter")
    kimi_hf.export_adapter(model, "export")
    save_file(outputs | {"adapted": model(ids).logits.detach()}, "outputs.safetensors")
    chats = ([{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"It is {n}."}] for n in range(4))
    Path("train.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def write_table():
    from datasets import Dataset

    def chat(reasoning="", **arguments):
        calls = [{"type": "function", "function": {"name": "look", "arguments": arguments}}] if arguments else None
        answer = {"role": "assistant", "reasoning_content": reasoning, "content": "It is.", "tool_calls": calls}
        return {"messages": [{"role": "user", "content": "Is it?"}, answer]}

    pair = {"instruction": "Add", "input": "1 2", "output": "3", "reasoning": "I add.", "passage": "It is a sum."}
    rows = [pair, chat(a=1), chat(b=2), chat("I see a red cross. " * 60)]
    Dataset.from_list([dict.fromkeys([*pair, "messages"]) | row for row in rows]).to_parquet("data.parquet")


def run(*words):
    return subprocess.run([sys.executable, *map(str, words)], check=True, stdout=subprocess.PIPE).stdout


def write_version_1(release):
    command = "-c", "import sys; from kimi_hf.cli.main import main; sys.exit(main(sys.argv[1:]))"
    run(*command, "overlay", "saved", "overlay")
    for link in filter(Path.is_symlink, Path("overlay").iterdir()):
        link.unlink()
        link.symlink_to(Path("..", "saved", link.name))
    room = "--devices", 1, "--memory", "450KB", "--context", 4
    Path("plan.json").write_bytes(run(*command, "plan", "saved", *room, "--json"))
    drafting = "--data", "train.jsonl", "--layers", 1, "--steps", 2, "--batch-size", 2, "--target-layers", 0, 1
    run(release / "examples" / "train_draft.py", "saved", "draft", *drafting)

    script = release / "examples" / "finetune.py", *(x for key in TRAINING for x in (f"--{key}", TRAINING[key]))
    run(*script, "--output_dir", "one rank")
    run(
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node",
        2,
        *script,
        "--ep_size",
        2,
        "--output_dir",
        "two ranks",
    )
    for name in ("one rank", "two ranks"):
        shutil.rmtree(Path(name, "checkpoint-2"))  # the folder itself has the same adapter


def write_version_2(release):
    """Each run is stopped by SIGTERM after its first checkpoint. Its twin is left to finish."""
    write_table()
    for name, options in RUNS.items():
        words = "-m", "kimi_hf", *COMMAND.split(), *options, "--output_dir"
        with subprocess.Popen([sys.executable, *words, name]) as process:
            state = Path(name, "checkpoint-4", "trainer_state.json")
            while process.poll() is None and not (state.is_file() and state.stat().st_size):
                time.sleep(0.002)
            process.send_signal(signal.SIGTERM)
        assert sorted(os.listdir(name)) == ["checkpoint-4", "run_settings.json"]
        run(*words, finished := f"{name} unbroken")
        for checkpoint in Path(finished).glob("checkpoint-*"):
            shutil.rmtree(checkpoint)


def write_version_2_ranks(release):
    import torch

    import kimi_hf
    from tests.support import randomize

    settings = json.loads(Path("saved", "config.json").read_text())
    settings["text_config"] |= {"quantization_config": None, "num_experts": 4, "num_experts_per_token": 2}
    settings["text_config"] |= dict.fromkeys(("hidden_size", "moe_intermediate_size", "routed_expert_hidden_size"), 8)
    settings["vision_config"] |= {"text_hidden_size": 8}
    model = randomize(kimi_hf.KimiK3ForConditionalGeneration(kimi_hf.KimiK3Config(**settings)))
    model.to(torch.bfloat16).save_pretrained("floats")
    kimi_hf.KimiK3Processor.from_pretrained("saved").save_pretrained("floats")
    for size, layout in FULL_RUNS.items():
        options = FULL | layout | {"output_dir": f"{size} ranks"}
        launcher = "-m", "torch.distributed.run", "--nproc-per-node", size, *LOOPBACK
        run(
            *launcher, release / "examples" / "finetune.py", *(x for key in options for x in (f"--{key}", options[key]))
        )
        shutil.rmtree(Path(f"{size} ranks", "checkpoint-2"))
    for name in ("saved", "adapter", "export"):
        shutil.rmtree(name)
    Path("outputs.safetensors").unlink()


def main(release, archive):
    os.environ.update(PYTHONPATH=f"{release / 'src'}{os.pathsep}{release}", HF_HUB_OFFLINE="1")
    run(__file__)
    sys.path[:0] = os.environ["PYTHONPATH"].split(os.pathsep)
    writers = {"0.1.0": write_version_1, "version-2": write_version_2, "version-2-ranks": write_version_2_ranks}
    writers[archive.name.removesuffix(".tar.xz")](release)
    with tarfile.open(archive, "w:xz", preset=9) as packed:
        for name in sorted(os.listdir()):
            packed.add(name, filter=lambda x: None if "__pycache__" in x.name else x)


if __name__ == "__main__":
    if paths := [Path(word).resolve() for word in sys.argv[1:]]:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            main(*paths)
    else:
        write_models()
