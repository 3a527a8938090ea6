"""`kimi-hf chat` and `kimi-hf eval`, with a model of their own and with a server."""

import io
import json
import os
import re
import subprocess
import sys

import pytest
import yaml

from kimi_hf.cli import chat
from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.serving.servers import ENVIRONMENT, PICTURES, described
from tests.training.samples import write_lines

pytestmark = pytest.mark.slow
QUESTION = "What is in the picture?"


@pytest.fixture(params=["own model", "server"])
def talk(request, monkeypatch, capsys):
    model = request.getfixturevalue("server").url if request.param == "server" else str(MODEL_FOLDER)

    def run(*lines):
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        assert main(["chat", model, "--temperature", "0"]) == 0
        return capsys.readouterr()

    return run


def test_chat_answers_about_a_picture_and_outlives_a_mistake(talk, tmp_path):
    PICTURES[0].image.save(file := tmp_path / "a b.png")
    printed = talk("/image nowhere.png", f"/image '{file}'", "What is in the picture?")
    assert "nowhere.png" in printed.err
    assert re.search(rf"I see .*\n{described(PICTURES[0])}\n\[\d+ tokens, [\d.]+ a second\]", printed.out)


def test_ctrl_c_stops_the_reply_alone(talk, tmp_path, monkeypatch):
    def interrupted_once(*texts, **options):
        if options.get("flush") and not stops:
            stops.append(texts)
            raise KeyboardInterrupt
        print(*texts, **options)

    stops = []
    monkeypatch.setattr(chat, "print", interrupted_once, raising=False)
    PICTURES[1].image.save(file := tmp_path / "a.png")
    printed = talk("Hello", "/clear", f"/image {file}", "What is in the picture?")
    assert described(PICTURES[1]) in printed.out.partition("[stopped]")[2]


def test_lm_eval_scores_right_answers_as_right_by_both_routes(server, tmp_path):
    answer = server.chat([{"role": "user", "content": QUESTION}]).choices[0].message
    assert answer.reasoning_content
    row = {"question": QUESTION, "answer": answer.content, "choices": ["Purple purple cross", answer.content]}
    shared = {"dataset_path": "json", "test_split": "train", "doc_to_text": "question", "target_delimiter": ""}
    shared["dataset_kwargs"] = {"data_files": str(write_lines(tmp_path / "rows.jsonl", [row]))}
    for name, settings in {
        "generated": {
            "output_type": "generate_until",
            "doc_to_target": "answer",
            "generation_kwargs": {"until": ["\n"]},
        },
        "choices": {"output_type": "multiple_choice", "doc_to_target": 1, "doc_to_choice": "choices"},
        "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_target": "answer"},
    }.items():
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(shared | settings | {"task": name}))

    def scores(model, arguments, tasks):
        command = [sys.executable, "-m", "kimi_hf", "eval", "--model", model, "--model_args", arguments]
        command += ["--tasks", ",".join(str(tmp_path / f"{task}.yaml") for task in tasks), "--apply_chat_template"]
        environment = os.environ | ENVIRONMENT | {"HF_DATASETS_CACHE": str(tmp_path / "cache")}
        run = subprocess.run([*command, "--output_path", tmp_path / model], env=environment, capture_output=True)
        assert run.returncode == 0, run.stderr.decode()[-3000:]
        results = json.loads(next((tmp_path / model).rglob("results*.json")).read_bytes())["results"]
        return {key.removesuffix(",none"): x for task in results.values() for key, x in task.items()}

    own = scores("kimi", f"pretrained={MODEL_FOLDER}", ["generated", "choices", "perplexity"])
    served = scores("local-chat-completions", f"model=toy,base_url={server.url}/chat/completions", ["generated"])
    arguments = f"model=toy,tokenizer={MODEL_FOLDER},base_url={server.url}/completions"
    served |= scores("kimi-completions", arguments, ["choices", "perplexity"])
    assert own["exact_match"] == own["acc"] == served["exact_match"] == served["acc"] == 1
    assert served["bits_per_byte"] == pytest.approx(own["bits_per_byte"], rel=0.02)
