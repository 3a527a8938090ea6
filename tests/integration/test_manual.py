"""The README and docs/: their samples run on small models, and what they name exists."""

import json
import random
import re
import shutil
import tomllib

import pytest
from transformers import AutoModelForCausalLM, AutoProcessor

import kimi_hf
from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER, draw_picture
from tests.processing.relatives.folders import CLIP, write_whole
from tests.support import ROOT
from tests.training.samples import record, write_lines

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PICTURE = draw_picture(random.Random("the manual"))
# By test_demo.py, speculative/test_trained.py and distributed/manual.py.
RUN_ELSEWHERE = {"README.md", "speculative.md", "parallelism.md"}


def samples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A small model for each one that the manual names."""
    k25, dots = (write_whole(family, tmp_path_factory.mktemp(family)) for family in ("k25", "dots"))
    k3 = dict.fromkeys(("moonshotai/Kimi-K3", "/models/Kimi-K3", "./Kimi-K3"), MODEL_FOLDER)
    return k3 | {"moonshotai/Kimi-K2.5": k25, "dots-studio/dots3-note-prev": dots}


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    from peft import LoraConfig, get_peft_model

    folder = tmp_path_factory.mktemp("manual")
    PICTURE.image.save(folder / "photo.jpg", quality=98)
    shutil.copy(CLIP, folder / "clip.mp4")
    write_lines(folder / "train.jsonl", [record() | {"chat_template_kwargs": {"thinking": False}}])
    model = AutoModelForCausalLM.from_pretrained(MODEL_FOLDER)
    get_peft_model(model, LoraConfig(target_modules=["o_proj"])).save_pretrained(folder / "tuned")
    return folder


@pytest.mark.parametrize("page", [p for p in PAGES if samples(p) and p.name not in RUN_ELSEWHERE], ids=lambda p: p.name)
def test_the_samples_run(page, stand_ins, workplace, monkeypatch):
    monkeypatch.chdir(workplace)
    monkeypatch.setattr("kimi_hf.ops.self_check.choice.fla_installed", lambda: False)  # on a GPU it tunes for minutes
    names = {
        "model": AutoModelForCausalLM.from_pretrained(MODEL_FOLDER, dtype="float32"),
        "processor": AutoProcessor.from_pretrained(MODEL_FOLDER),
        "messages": record()["messages"][:1],
    }
    for sample in samples(page):
        names["path"] = str(stand_ins["moonshotai/Kimi-K2.5"] if "clip.mp4" in sample else MODEL_FOLDER)
        for name, folder in stand_ins.items():
            sample = sample.replace(f'"{name}"', repr(str(folder)))
        sample = sample.replace('TrainingArguments("tuned"', 'TrainingArguments("tuned", max_steps=1')
        sample = sample.replace('model_kwargs={"devices": 16}', "")  # distributed/test_devices.py runs it on two
        exec(re.sub(r"max_new_tokens=\d+", "max_new_tokens=2", sample), names)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_names_exists(page, capsys):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        assert (target := page.parent / (file or page.name)).exists()
        assert not anchor or anchor in anchors(target)
    for path in re.findall(r"(?<![\w/])(?:tests|examples|benchmarks|hub_kernels|src)/[\w/.]*[\w/]", text):
        assert (ROOT / path).exists()
    assert set(re.findall(r"\bkimi_hf\.(\w+)", text)) <= {*kimi_hf.__all__, "__all__"}
    for command, rest in re.findall(r"(?:^|`|\$ |&& )kimi-hf ([a-z-]+)([^`\n#]*)", text, re.MULTILINE):
        if command in (
            "runs",
            "reads",
            "implements",
            "run",
            "eval",
        ):  # a sentence that starts a line, or another program
            continue
        method = re.findall(r"--method (?:dpo|kto|grpo)", rest)[:1]
        words = ["--help_all", *" ".join(method).split()] if command == "finetune" else ["--help"]
        with pytest.raises(SystemExit, match="0"):
            main([command, *words])
        assert set(re.findall(r"--[\w-]+", rest)) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


def test_the_source_files_and_folders_that_the_manual_names_exist():
    """A page may give only the end of a path."""
    tops = [ROOT / name for name in ("benchmarks", "examples", "hub_kernels", "src", "tests")]
    paths = (path for top in tops for path in (top, *top.rglob("*")))
    present = "\n".join(path.as_posix() + "/" * path.is_dir() for path in paths) + "\n"
    prose = "".join(re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL) for page in PAGES)
    named = set(re.findall(r"`([\w./-]+(?:\.(?:py|c|h|cpp|csv)|/))`", prose)) - {"FILE.py"}
    assert len(named) > 50
    assert [name for name in named if f"/{name}\n" not in present] == []


def test_the_settings_and_records_in_the_manual_parse():
    found = [x for page in PAGES for x in re.findall(r"```(json|toml)\n(.*?)```", page.read_text(), re.DOTALL)]
    assert found
    assert all((json if kind == "json" else tomllib).loads(text) for kind, text in found)


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])
