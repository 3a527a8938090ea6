import json
import random
import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, pipeline

from kimi_hf.checkpoint import pretrained
from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import COLOURS, MODEL_FOLDER, SHAPES, draw_picture
from kimi_hf.serving.sampling import Sampling
from tests.support import GOLDEN, ROOT, read_tensors
from tests.training.samples import record, write_lines

PICTURES = [draw_picture(random.Random(f"not seen in training {index}")) for index in range(120)]
QUESTIONS = [
    ("What is in the picture?", "A {0.colour} {0.shape}.", len(COLOURS) * len(SHAPES)),
    ("What colour is the shape?", "It is {0.colour}.", len(COLOURS)),
    ("What shape is it?", "It is a {0.shape}.", len(SHAPES)),
]


@pytest.mark.parametrize(("question", "answer", "choices"), QUESTIONS)
@pytest.mark.parametrize("thinking", [True, False])
def test_the_toy_answers_from_the_picture(question, answer, choices, thinking):
    pipe = pipeline("image-text-to-text", model=str(MODEL_FOLDER), dtype="bfloat16")
    text = {"type": "text", "text": question}
    chats = [[{"role": "user", "content": [{"type": "image", "image": p.image}, text]}] for p in PICTURES]
    inputs = pipe.processor(messages=chats, thinking=thinking).to(pipe.model.device)
    replies = [
        pipe.processor.parse_response(row[len(prompt) :], prefix=prompt)["content"]
        for row, prompt in zip(pipe.model.generate(**inputs, max_new_tokens=32), inputs["input_ids"], strict=True)
    ]

    def accuracy(truths):
        return sum(reply == answer.format(truth) for reply, truth in zip(replies, truths, strict=True)) / len(replies)

    assert accuracy(PICTURES) >= 0.95
    assert accuracy(PICTURES[1:] + PICTURES[:1]) < 1 / choices + 0.1  # each was shown its neighbour's picture


def test_the_toy_is_small_and_in_the_releases_format():
    assert sum(path.stat().st_size for path in MODEL_FOLDER.iterdir()) <= 5e6
    assert "language_model.model.layers.1.block_sparse_moe.experts.0.w1.weight_packed" in read_tensors(MODEL_FOLDER)


def test_the_training_script_writes_the_same_files(tmp_path):
    steps = ["--vision-steps", "10", "--language-steps", "2"]  # of ten, the rate would rise for exactly one
    subprocess.run([sys.executable, ROOT / "examples" / "train_demo.py", tmp_path, *steps], check=True)
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in MODEL_FOLDER.iterdir()}
    assert (tmp_path / "tiktoken.model").read_bytes() == (MODEL_FOLDER / "tiktoken.model").read_bytes()
    assert read_tensors(tmp_path).keys() == read_tensors(MODEL_FOLDER).keys()


def test_demo_and_generate_commands(tmp_path, capsys):
    picture, file = draw_picture(random.Random(7)), str(tmp_path / "图 片.png")
    assert main(["demo", "--seed", "7", "--save", file]) == 0
    assert f"Answer:    A {picture.colour} {picture.shape}." in capsys.readouterr().out
    assert main(["generate", str(MODEL_FOLDER), "--image", file, "What shape is it?", "--temperature", "0"]) == 0
    printed = capsys.readouterr()
    assert printed.out == f"It is a {picture.shape}.\n"
    assert f"I see a {picture.colour} {picture.shape}.\n" in printed.err
    assert main(["generate", str(MODEL_FOLDER), "Hello", "--max-new-tokens", "2", "--temperature", "1"]) == 0
    assert "cut at 2 tokens" in capsys.readouterr().err


def test_generate_counts_the_reply_for_a_checkpoints_penalties(tmp_path):
    file = shutil.copytree(MODEL_FOLDER, tmp_path / "model") / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"frequency_penalty": 1}))
    with mock.patch.object(Sampling, "penalised", autospec=True, side_effect=Sampling.penalised) as penalised:
        assert main(["generate", str(file.parent), "Hello", "--max-new-tokens", "3", "--temperature", "0"]) == 0
    assert [call.args[3].total() for call in penalised.call_args_list] == [0, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "./nowhere", "Hello"], "is not a folder"),
        (["generate", str(ROOT / "tests"), "Hello"], "is not a checkpoint"),
        (["generate", str(GOLDEN / "k3-mxfp4"), "Hello"], "tiktoken.model"),
        (["generate", str(MODEL_FOLDER), " "], "prompt is empty"),
        (["generate", str(MODEL_FOLDER), "--image", "nowhere.png", "Hello"], "nowhere.png"),
        (["demo", "--save", __file__], "already exists"),
    ],
)
def test_a_mistake_is_one_line(arguments, message, capsys):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_readmes_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    PICTURES[0].image.save("photo.png")
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    # distributed/test_devices.py runs such a pipeline on two.
    exec(example.replace(', model_kwargs={"devices": 16}', ""), {"path": str(MODEL_FOLDER)})
    assert f"A {PICTURES[0].colour} {PICTURES[0].shape}." in capsys.readouterr().out


@pytest.mark.parametrize("command", ["generate", "serve", "profile", "finetune"])
def test_a_command_builds_the_empty_model_once_before_its_load(command, tmp_path, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(MODEL_FOLDER)
    get_peft_model(model, LoraConfig(target_modules=["o_proj"])).save_pretrained(adapter := tmp_path / "a" / "tuned")
    write_lines(data := tmp_path / "data.jsonl", [record()] * 4)
    words = {
        "generate": f"{MODEL_FOLDER} Hello",
        "serve": f"{MODEL_FOLDER} --port 0 --adapters {adapter.parent}",
        "profile": f"{MODEL_FOLDER} {data} {tmp_path}/use.json",
        "finetune": f"--model {MODEL_FOLDER} --train_file {data} --output_dir {tmp_path}/out --use_cpu",
    }[command]
    monkeypatch.setattr(pretrained, "outline_of", built := mock.Mock(wraps=pretrained.outline_of))
    for start in ("checkpoint.pretrained.load_on_devices", "cli.finetune_trainer.run_on_ranks"):
        monkeypatch.setattr(f"kimi_hf.{start}", mock.Mock(side_effect=KeyboardInterrupt))
    assert main([command, *words.split(), "--devices", "2", "--adapter", str(adapter)]) == 130
    assert built.call_count == 1
