"""What a user meets: the help, the advice on a wrong name, the log, the saved folder and the examples."""

import re
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor, pipeline

from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER
from kimi_hf.training import progress
from kimi_hf.training.trainer import _save_without_code
from tests.processing.relatives.folders import write_whole
from tests.support import ROOT
from tests.training.samples import pictures, record, write_lines
from tests.training.test_steps import history


@pytest.mark.parametrize("method", ["sft", "dpo", "kto", "grpo"])
def test_the_help_fits_two_screens_and_names_real_options(method, capsys):
    def shown(flag):
        with pytest.raises(SystemExit, match="0"):
            main(["finetune", "--method", method, flag])
        return capsys.readouterr().out

    short, whole = shown("--help"), shown("--help_all")
    assert len(short.splitlines()) <= 48
    assert max(map(len, short.splitlines())) <= 80
    assert set(re.findall(r"--\w+", short)) < set(re.findall(r"--\w+", whole))
    assert "--adam_beta1" in whole


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("--lora-rnak 4", "Did you mean --lora_rank?"),
        ("--cutoff_len=9", "Did you mean --max_length?"),
        ("--pref_beta 0.1", "--beta needs --method dpo"),
        ("--method dpo --pref_beta 0.1", "Did you mean --beta?"),
        ("--zzz", "--help_all"),
    ],
)
def test_an_unknown_option_gets_the_nearest_name(refused, words, advice):
    assert advice in refused(*words.split())


def test_each_unknown_key_of_a_file_gets_a_line(tmp_path, capsys):
    (file := tmp_path / "run.yaml").write_text("model_name_or_path: a b\ndataset: c\nseed: 1\ntemplate: kimi\n")
    assert main(["finetune", str(file)]) == 1
    model, data, template = capsys.readouterr().err.splitlines()
    assert (model.split()[-1], data.split()[-1], "Leave it out" in template) == ("--model?", "--train_file?", True)


def test_a_run_logs_its_rate_and_leaves_a_plot_and_no_code(finetune, tmp_path, processor):
    out, (status, printed) = tmp_path / "out", finetune("--logging_steps", 1)
    assert (status, "tokens_per_second" in printed) == (0, True)
    assert [entry["tokens_per_second"] > 0 for entry in history(out)] == [True, True]
    assert Image.open(out / "training_loss.png").format == "PNG"
    assert not [*out.rglob("*.py"), *out.rglob(".processor*")]
    messages = record()["messages"][:1]
    for folder, trusts in ((out, None), (out, True), (out / "checkpoint-1", None)):
        saved = AutoProcessor.from_pretrained(folder, trust_remote_code=trusts)
        assert type(saved) is type(processor)
        assert saved.apply_chat_template(messages) == processor.apply_chat_template(messages)
    assert pipeline("image-text-to-text", model=str(out), device="cpu")(text=messages, max_new_tokens=1)


@pytest.mark.parametrize("family", ["k25", "dots"])
def test_a_relatives_processor_loads_without_its_code(family, tmp_path):
    for name in ("model", "out"):
        (tmp_path / name).mkdir()
    processor = AutoProcessor.from_pretrained(write_whole(family, tmp_path / "model"))
    _save_without_code(processor, tmp_path / "out")
    saved = AutoProcessor.from_pretrained(tmp_path / "out")
    assert not [*(tmp_path / "out").rglob("*.py")]
    for part in (lambda x: x, lambda x: x.tokenizer, lambda x: x.image_processor):
        assert type(part(saved)) is type(part(processor))


def test_the_rate_leaves_out_padding_and_saving(monkeypatch):
    monkeypatch.setattr(progress, "time", clock := SimpleNamespace(perf_counter=lambda: clock.now, now=0))
    meter, mask = progress.Throughput(torch.device("cpu"), 1), torch.tensor([[1, 1, 1], [1, 0, 0]])
    batches = {"attention_mask": mask}, {"input_ids": mask}, {"prompt_mask": mask, "completion_mask": mask}
    for batch, rate in zip(batches, (2, 3, 4), strict=True):
        meter.count(batch)
        clock.now += 2
        meter.on_step_end()
        assert meter.summary(whole_run=False) == {"tokens_per_second": rate}
        clock.now += 100
        meter.on_save()
    assert meter.summary(whole_run=True) == {"tokens_per_second": 3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "row"),
    [
        ("finetune", {"prompt": "Name a colour.", "completion": "Red."}),
        ("finetune_trl", {"prompt": "Name a colour.", "completion": "Red."}),
        ("dpo", {x: [{"role": "assistant", "content": x}] for x in ("chosen", "rejected")} | {"images": ["1.png"]}),
        ("grpo", {"prompt": "Count to three.", "answer": 3}),
    ],
)
def test_an_example_runs_as_its_first_line_says(script, row, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "train.jsonl", [{"prompt": [{"role": "user", "content": "Name a colour."}]} | row])
    pictures(1)[0].save("1.png")
    file = ROOT / "examples" / f"{script}.py"
    names = {"MODEL": str(MODEL_FOLDER), "DATA": "train.jsonl", "OUTPUT_DIR": "tuned"}
    words = file.read_text().splitlines()[0].strip('"').split()[1:]
    monkeypatch.setattr(sys, "argv", [names.get(word, word) for word in words])
    runpy.run_path(str(file), run_name="__main__")
    assert (tmp_path / "tuned" / "adapter_model.safetensors").is_file()
    assert history(tmp_path / "tuned")[-1]["tokens_per_second"] > 0
