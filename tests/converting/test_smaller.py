"""`convert --layers`, and pruning by what `kimi-hf profile` has measured."""

import contextlib
import io
import json
import random
import re
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoModelForCausalLM, AutoProcessor

from kimi_hf import ConversationCollator, ExpertLoad, load_adapter, prepare_lora, read_conversations
from kimi_hf.checkpoint.adapter_base import router_sample
from kimi_hf.checkpoint.pretrained import outline
from kimi_hf.cli.main import main
from kimi_hf.converting.pruning import mixtures_of
from kimi_hf.demo.pictures import MODEL_FOLDER, draw_picture
from kimi_hf.training.expert_profile import DataSource, ExpertProfile, LayerUse
from tests.converting.commands import files_in, read_json, run
from tests.formats.builders import read_weights, write_weights
from tests.models.relatives.tiny import write_k25
from tests.support import GOLDEN, OUTPUT_TOLERANCE, error, random_ids, tiny_model

SOURCES = [("k3", None), ("k3", "mxfp4"), ("k3", "w4a8"), ("k25", "int4"), ("k25", "w4a8_static"), ("dots", "fp8")]
QUESTION = "What is in the picture?"
KEPT = 5  # of the toy's 8 experts


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        return main([*map(str, words)]), out.getvalue(), err.getvalue()


def succeed(*words):
    status, out, err = command(*words)
    assert status == 0, err
    return out


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


@torch.no_grad()
def assert_first_layers(source, folder, count):
    succeed("convert", source, folder, "--layers", count)
    whole, cut, ids = load(source), load(folder), random_ids(1, 14)
    options = {"output_hidden_states": [count], "hidden_states_kind": "raw"}
    assert torch.equal(cut(ids, **options).hidden_states[-1], whole(ids, **options).hidden_states[count])
    reply = cut.generate(ids, min_new_tokens=2, max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    assert error(reply.logits[-1], cut(reply.sequences[:, :-1]).logits[:, -1]) < OUTPUT_TOLERANCE


@pytest.mark.parametrize(("family", "recipe"), SOURCES)
def test_the_first_layers_keep_their_bytes(checkpoint, family, recipe, tmp_path):
    assert_first_layers(source := checkpoint(family, recipe)[0], tmp_path, 2)
    before, after = read_weights(source), read_weights(tmp_path)
    assert after.keys() == {name for name in before if not re.search(r"model\.layers\.[2-9]", name)}
    for name, x in after.items():
        assert (x.dtype, x.shape) == (before[name].dtype, before[name].shape)
        assert torch.equal(x.flatten().view(torch.uint8), before[name].flatten().view(torch.uint8))


@pytest.mark.parametrize("count", [1, 4])
def test_k31_can_be_cut_before_its_first_experts_or_after_an_indexer(count, tmp_path):
    assert_first_layers(GOLDEN / "k31-mxfp4", tmp_path, count)


def test_dots3_note_as_transformers_saves_it_can_be_cut(checkpoint, tmp_path):
    load(checkpoint("dots")[0]).save_pretrained(tmp_path / "saved")
    (tmp_path / "saved" / "kimi_hf_origin.json").unlink()
    assert_first_layers(tmp_path / "saved", tmp_path / "cut", 3)


def test_layers_for_multi_token_prediction_are_dropped(tmp_path):
    source = write_k25(tmp_path / "source", num_nextn_predict_layers=1)
    write_weights(source, read_weights(source) | {"model.layers.3.eh_proj.weight": torch.ones(64, 128)})
    succeed("convert", source, tmp_path / "cut", "--layers", 3, "--to", "bf16")
    assert not any("eh_proj" in name for name in read_weights(tmp_path / "cut"))
    assert read_json(tmp_path / "cut" / "config.json")["text_config"]["num_nextn_predict_layers"] == 0


def random_profile(source, path, seed=0):
    """Returns the file, and each layer's experts from the best down."""
    (model, stored), rng, layers = outline(source), random.Random(seed), {}
    for index, mixture in mixtures_of(model).items():
        weights = rng.sample(range(1, 100), mixture.experts.num_experts)
        layers[index] = LayerUse(weights, weights, weights)
    ExpertProfile(str(source), router_sample(stored), DataSource("", None, [], 9, 1), "", 0, layers).write(path)
    return path, {index: torch.tensor(x.weights).argsort(descending=True).tolist() for index, x in layers.items()}


@torch.no_grad()
def without_the_rest(model, kept):
    for index, mixture in mixtures_of(model).items():
        bias = mixture.gate.e_score_correction_bias
        bias[[expert for expert in range(len(bias)) if expert not in kept[index]]] = -100
    return model


@pytest.mark.parametrize(("family", "recipe"), [*SOURCES[1:], ("uneven", None)])
def test_a_pruned_model_is_one_that_never_chooses_the_others(checkpoint, family, recipe, tmp_path):
    if family == "uneven":
        tiny_model(n_routed_experts_per_layer=[0, 7, 2, 5], num_experts_per_token=2).save_pretrained(tmp_path / family)
    source = tmp_path / family if family == "uneven" else checkpoint(family, recipe)[0]
    profile, ranked = random_profile(source, tmp_path / "profile.json")
    succeed("convert", source, tmp_path / "pruned", "--profile", profile, "--keep-experts", 3, "--skip-loss")
    whole, ids = without_the_rest(load(source), {index: x[:3] for index, x in ranked.items()}), random_ids(2, 9)
    assert error(load(tmp_path / "pruned")(ids).logits, whole(ids).logits) < OUTPUT_TOLERANCE


def test_an_adapter_on_experts_is_merged_before_they_are_numbered_afresh(checkpoint, tmp_path):
    model = load(source := checkpoint("k3")[0])
    settings = prepare_lora(model, LoraConfig(r=2, target_modules=["w2", "o_proj"], init_lora_weights=False))
    get_peft_model(model, settings).save_pretrained(tmp_path / "adapter")
    smaller = "--profile", random_profile(source, tmp_path / "use.json")[0], "--keep-experts", 3, "--layers", 3
    merging = "--adapter", tmp_path / "adapter", "--to", "bf16"
    succeed("convert", source, tmp_path / "at once", *merging, *smaller, "--skip-loss")
    succeed("convert", source, tmp_path / "merged", *merging)
    succeed("convert", tmp_path / "merged", tmp_path / "in turn", *smaller, "--skip-loss")
    torch.testing.assert_close(read_weights(tmp_path / "at once"), read_weights(tmp_path / "in turn"), rtol=0, atol=0)


def test_an_adapter_on_experts_goes_only_onto_the_pruning_that_it_was_trained_on(checkpoint, tmp_path):
    source, profile = checkpoint("k3")[0], tmp_path / "use.json"
    pruning = "--profile", random_profile(source, profile)[0], "--keep-experts", 3, "--skip-loss"
    succeed("convert", source, tmp_path / "own", *pruning)
    succeed("convert", source, tmp_path / "quantised", *pruning, "--to", "w4a8")
    random_profile(source, profile, seed=1)
    succeed("convert", source, tmp_path / "other", *pruning)
    for name, routed in (("experts", True), ("attention", False)):
        settings = prepare_lora(model := load(tmp_path / "own"), LoraConfig(r=2, target_modules=["o_proj"]), routed)
        get_peft_model(model, settings).save_pretrained(tmp_path / name)

    load_adapter(load(tmp_path / "quantised"), tmp_path / "experts")
    load_adapter(load(tmp_path / "other"), tmp_path / "attention")
    with pytest.raises(ValueError, match="another pruning"):
        load_adapter(load(tmp_path / "other"), tmp_path / "experts")


def test_each_of_a_routers_groups_keeps_its_best(tmp_path):
    source = write_k25(tmp_path / "source", n_group=2, topk_group=1)
    profile, ranked = random_profile(source, tmp_path / "profile.json")
    pruning = source, tmp_path / "pruned", "--profile", profile, "--skip-loss", "--keep-experts"
    assert "from 4 to 8, in steps of 2" in run(*pruning, 5)[2]
    succeed("convert", *pruning, 4)
    kept = {i: [x for group in (0, 1) for x in [x for x in ranked[i] if x // 4 == group][:2]] for i in ranked}
    ids = random_ids(2, 9)
    expected = without_the_rest(load(source), kept)(ids).logits
    assert error(load(tmp_path / "pruned")(ids).logits, expected) < OUTPUT_TOLERANCE


def write_records(folder, count, seed):
    """Pictures of one kind: circles."""
    rng, lines = random.Random(seed), []
    folder.mkdir()
    while len(lines) < count:
        if (picture := draw_picture(rng)).shape == "circle":
            picture.image.save(folder / (name := f"{len(lines)}.png"))
            answer = {
                "reasoning_content": f"I see a {picture.colour} circle.",
                "content": f"A {picture.colour} circle.",
            }
            content = [{"type": "image", "image": name}, {"type": "text", "text": QUESTION}]
            lines.append({"messages": [{"role": "user", "content": content}, {"role": "assistant", **answer}]})
    (folder / "records.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder / "records.jsonl"


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    root = tmp_path_factory.mktemp("profile")
    options = "--held-out", 4, "--max-length", 600, "--expert-offload", "disk", "--expert-cache", 0
    out = succeed("profile", MODEL_FOLDER, write_records(root / "data", 16, 0), root / "circles.json", *options)
    assert "of 12 record(s)" in out
    return root / "circles.json"


@pytest.fixture(scope="module")
def pruned(profile):
    folder = profile.parent / "pruned"
    return folder, succeed("convert", MODEL_FOLDER, folder, "--profile", profile, "--keep-experts", KEPT)


def records_of(profile):
    collator = ConversationCollator(AutoProcessor.from_pretrained(MODEL_FOLDER))
    return collator, read_conversations(profile.parent / "data" / "records.jsonl", collator)


@torch.no_grad()
def test_a_profile_has_the_routers_choices_and_the_report_the_held_out_loss(profile, pruned):
    (collator, records), model, found = records_of(profile), load(MODEL_FOLDER), read_json(profile)
    batch, use = collator([x for index, x in enumerate(records) if index % 4 != 3]), ExpertLoad(model)
    model(**batch)
    for name, expected in (("choices", use.counts()), ("weights", use.weights())):
        measured = torch.tensor([layer[name] for layer in found["layers"].values()])
        assert error(measured, expected) < 0.02  # the toy's own type is bfloat16, in which a near tie may turn
    assert {sum(layer["choices"]) for layer in found["layers"].values()} == {2 * int(batch["attention_mask"].sum())}
    with Image.open(profile.with_suffix(".png")) as picture:
        assert len(picture.getcolors(1 << 16)) > 10

    folder, report = pruned
    best = use.weights().topk(KEPT).indices
    share = float(re.search(r"([\d.]+)% of the choices", report)[1])
    assert share == pytest.approx(100 * float(use.counts().gather(1, best).sum() / use.counts().sum()), abs=1)
    losses = [float(x) for x in re.search(r"4 held-out record\(s\): ([\d.]+) before, ([\d.]+) after", report).groups()]
    expected = [float(x(**collator(records[3::4])).loss) for x in (model, load(folder))]
    assert losses == pytest.approx(expected, rel=0.1, abs=2e-4)
    assert "pruned on one subject fails on others" in report


@torch.no_grad()
def test_the_pruned_toy_still_answers_and_beats_random_choices(profile, pruned, tmp_path):
    collator, model, rng = records_of(profile)[0], load(pruned[0]), random.Random(0)
    records = read_conversations(write_records(tmp_path / "new", 6, 1), collator)
    batch = collator(records) | {"skip_logits": False}
    out, wanted = model(**batch), batch["labels"][:, 1:]
    assert torch.equal(out.logits[:, :-1].argmax(-1)[wanted >= 0], wanted[wanted >= 0])  # so greedy replies are right
    for _ in range(3):
        other = without_the_rest(load(MODEL_FOLDER), {index: rng.sample(range(8), KEPT) for index in (1, 2, 3)})
        assert other(**batch).loss > out.loss


def test_a_pruned_folder_is_sound_and_tunes(profile, pruned, tmp_path):
    assert "is sound" in succeed("verify", pruned[0], "--deep")
    data = profile.parent / "data" / "records.jsonl"
    succeed("finetune", "--model", pruned[0], "--train_file", data, "--output_dir", tmp_path, "--max_steps", 1)
    assert (tmp_path / "adapter_model.safetensors").is_file()


@pytest.mark.parametrize("target", ["mxfp4", pytest.param("w4a8", marks=pytest.mark.slow)])
def test_as_many_experts_are_kept_as_the_plan_has_room_for(profile, target, tmp_path):
    def offloads(folder, memory):
        status, out, _ = command("plan", folder, "--devices", 1, "--memory", memory, "--context", 8, "--json")
        return status != 0 or any(name.endswith(".experts") for name in json.loads(out))

    pruning = "--profile", profile, "--skip-loss", "--to", target
    succeed("convert", MODEL_FOLDER, tmp_path / "six", *pruning, "--keep-experts", 6)
    low, high = 0, 1 << 34
    while high - low > 4096:
        low, high = (middle, high) if offloads(tmp_path / "six", middle := (low + high) // 2) else (low, middle)
    for memory, count in ((high, 6), (low, 5), (1 << 40, 8)):
        fitting = "--devices", 1, "--memory", memory, "--context", 8, "--overwrite"
        assert f"Kept {count} of 8" in succeed("convert", MODEL_FOLDER, tmp_path / "fit", *pruning, *fitting)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "Give --to"),
        ("--layers 0", "from 1 to the model's 4"),
        ("--layers 5", "from 1 to the model's 4"),
        ("--layers 2 --adapter x", "Give --to"),
        ("--keep-experts 4", "needs --profile"),
        ("--profile PROFILE", "either --keep-experts, or"),
        ("--profile PROFILE --keep-experts 4 --devices 2 --memory 1GB", "either --keep-experts, or"),
        ("--profile PROFILE --keep-experts 1", "from 2 to 8"),
        ("--profile PROFILE --keep-experts 9", "from 2 to 8"),
        ("--profile PROFILE --keep-experts 4 --layers 1", "no routed experts to prune"),
        ("--profile PROFILE --devices 2 --memory 1MB", "Even with 2 experts a layer"),
        ("--profile PROFILE --devices 0 --memory 1GB", "--devices must be"),
        ("--profile CONFIG --keep-experts 4", "is not a profile"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(profile, options, message, tmp_path):
    words = [{"PROFILE": profile, "CONFIG": MODEL_FOLDER / "config.json"}.get(x, x) for x in options.split()]
    status, _, err = run(MODEL_FOLDER, tmp_path / "out", *words)
    assert (status, message in err, (tmp_path / "out").exists()) == (1, True, False), err


def test_a_profile_of_another_model_or_of_changed_data_is_refused(profile, pruned, tmp_path):
    def refusal(source, contents):
        (tmp_path / "profile.json").write_text(json.dumps(contents))
        status, _, err = run(source, tmp_path / "out", "--profile", tmp_path / "profile.json", "--keep-experts", 3)
        assert (status, (tmp_path / "out").exists()) == (1, False)
        return err

    found = read_json(profile)
    assert "another model" in refusal(pruned[0], found)
    assert "another model" in refusal(MODEL_FOLDER, found | {"router": found["router"][::-1]})
    assert "damaged profile" in refusal(MODEL_FOLDER, found | {"layers": {"1": {"choices": [1]}}})
    data = shutil.copytree(profile.parent / "data", tmp_path / "data") / "records.jsonl"
    data.write_text(data.read_text().replace("What is in the picture?", "What is this?"))
    assert "has changed since" in refusal(MODEL_FOLDER, found | {"data": found["data"] | {"name": str(data)}})


def test_profiling_refuses_before_the_load_and_replaces_nothing(profile, tmp_path):
    data, before = profile.parent / "data" / "records.jsonl", files_in(profile.parent)
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"messages": 3}\n')
    for words, message in (
        ((data, profile), "already exists"),
        ((data, tmp_path / "profile.png"), "must end in .json"),
        ((profile, profile, "--overwrite"), "is the data file"),
        ((data, tmp_path / "new.json", "--held-out", 16), "too few to hold 16 out"),
        ((tmp_path / "bad.jsonl", tmp_path / "new.json"), "bad.jsonl:2"),
    ):
        status, _, err = command("profile", MODEL_FOLDER, *words)
        assert (status, message in err) == (1, True), err
    assert files_in(profile.parent) == before


def test_a_column_that_would_not_be_read_must_be_named(tmp_path):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "A red circle."}]
    (data := tmp_path / "data.jsonl").write_text(f"{json.dumps({'messages': messages, 'context': 'Some text.'})}\n" * 2)
    assert "context" in command("profile", MODEL_FOLDER, data, tmp_path / "use.json")[2]
    succeed("profile", MODEL_FOLDER, data, tmp_path / "use.json", "--ignore-columns", "Context")


@pytest.mark.slow
def test_ranks_measure_what_one_process_does(profile, tmp_path):
    data = profile.parent / "data" / "records.jsonl"
    succeed("profile", MODEL_FOLDER, data, tmp_path / "ranks.json", "--held-out", 4, "--devices", 2)
    ours, theirs = ([x["weights"] for x in read_json(f)["layers"].values()] for f in (tmp_path / "ranks.json", profile))
    assert error(torch.tensor(ours), torch.tensor(theirs)) < 0.02
