"""Speculative decoding gives what plain decoding gives."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache, Qwen3Config, StaticCache

from kimi_hf import KimiK3ForCausalLM, KimiK3TextConfig, load_draft
from kimi_hf.generation.speculation import _keep_or_replace
from kimi_hf.models.dspark.configuration_dspark import K3DSparkConfig
from kimi_hf.models.dspark.modeling_dspark import K3DSparkModel
from kimi_hf.models.dspark.proposer_dspark import DraftProposer
from tests.generation.speculative.plain_draft import PlainDraft
from tests.generation.test_generate import batch_of, compiling, with_images
from tests.support import OUTPUT_TOLERANCE, error, random_ids, randomize

PROMPT = random_ids(1, 9)
DETAILS = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


@pytest.fixture(scope="module")
def plain(target):
    return target.generate(PROMPT, max_new_tokens=40, **DETAILS)


@pytest.fixture
def steer(monkeypatch):
    """The draft runs, but then guesses `truth`, wrongly at each position of `mistakes` in turn."""

    def install(truth, mistakes=(7,)):
        propose, turns = DraftProposer.propose, itertools.cycle(mistakes)

        def steered(self, ids, mask):
            guesses, right = propose(self, ids, mask)[0], truth[:, ids.shape[1] : ids.shape[1] + 7]
            guesses[:, : right.shape[1]] = right
            return (guesses + (torch.arange(7) == next(turns))) % 256 + guesses // 256 * 256, None

        monkeypatch.setattr(DraftProposer, "propose", steered)

    return install


def assert_same(out, plain):
    count = len(out.logits)
    assert torch.equal(out.sequences, plain.sequences[:, : out.sequences.shape[1]])
    assert count == len(out.scores) == out.sequences.shape[1] - (plain.sequences.shape[1] - len(plain.logits))
    assert error(torch.cat(out.logits), torch.cat(plain.logits[:count])) < OUTPUT_TOLERANCE


class Streamer(list):
    put, ended = list.append, False

    def end(self):
        self.ended = True


@pytest.mark.parametrize("kind", ["mla", "gqa"])
def test_a_random_draft_changes_nothing(kind, target, drafts, plain):
    out = target.generate(PROMPT, assistant_model=drafts[kind], max_new_tokens=8, **DETAILS)
    assert_same(out, plain)
    assert len(out.logits) == 8
    assert out.mean_accepted_tokens < 1.5


@pytest.mark.parametrize(("kind", "cache"), [("mla", "dynamic"), ("gqa", "static")])
def test_a_rejection_at_every_position(kind, cache, target, drafts, plain, steer):
    steer(plain.sequences, range(8))
    options = {"cache_implementation": cache, "streamer": (streamer := Streamer()), "max_new_tokens": 38}
    out = target.generate(PROMPT, assistant_model=drafts[kind], **options, **DETAILS)
    assert_same(out, plain)
    assert out.accepted_tokens == [1, 2, 3, 4, 5, 6, 7, 8, 1]
    assert out.mean_accepted_tokens == 37 / 9
    assert torch.cat([piece.flatten() for piece in streamer]).tolist() == out.sequences[0].tolist()
    assert streamer.ended


@pytest.mark.parametrize(
    ("kind", "reason"), [("mla", "end token"), ("gqa", "end token"), ("mla", "length"), ("gqa", "criterion")]
)
def test_stopping_inside_a_block_leaves_a_cache_to_go_on_from(kind, reason, target, drafts, plain, steer):
    steer(plain.sequences)
    reply = plain.sequences[0, 9:].tolist()
    count = next(n for n in (4, 5, 6, 7) if reply[n - 1] not in reply[: n - 1])
    stop = {
        "end token": {"eos_token_id": reply[count - 1]},
        "length": {"max_new_tokens": count},
        "criterion": {"stopping_criteria": [lambda ids, _: torch.tensor([ids.shape[1] == 9 + count])]},
    }
    out = target.generate(PROMPT, assistant_model=drafts[kind], **{"max_new_tokens": 20} | stop[reason], **DETAILS)
    assert_same(out, plain)
    assert out.accepted_tokens == [count - 1]
    onward = target.generate(out.sequences, cache=out.cache, max_new_tokens=2, **DETAILS)
    assert error(torch.cat(onward.logits), torch.cat(plain.logits[count : count + 2])) < OUTPUT_TOLERANCE


def test_processors_see_the_calls_of_plain_decoding(target, drafts, steer):
    calls, options = [], {"max_new_tokens": 12, "repetition_penalty": 3.0, "no_repeat_ngram_size": 1}
    options["logits_processor"] = [lambda ids, scores: calls.append(ids.tolist()) or scores]
    steer(expected := target.generate(PROMPT, **options), [3, 7, 0])
    assert torch.equal(target.generate(PROMPT, assistant_model=drafts["mla"], **options), expected)
    assert calls[:12] == calls[12:]


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 5, "cache_implementation": "static"}], ids=str)
def test_images_and_padding(options, target, drafts, steer):
    inputs = batch_of([with_images(2, seed=1)]) | DETAILS | {"max_new_tokens": 9}
    inputs["attention_mask"][0, :2] = 0
    steer((plain := target.generate(**inputs)).sequences, [2, 7])
    out = target.generate(**inputs, **options, assistant_model=drafts["gqa"])
    assert_same(out, plain)
    assert out.accepted_tokens == [3, 5]


def test_a_prompt_of_embeddings(target, drafts, plain):
    embeds = target.get_input_embeddings()(PROMPT)
    for helper in ({"assistant_model": drafts["mla"]}, {"prompt_lookup_num_tokens": 3}):
        assert torch.equal(target.generate(inputs_embeds=embeds, **helper, max_new_tokens=4), plain.sequences[:, 9:13])


def test_prompt_lookup(target):
    options = DETAILS | {"max_new_tokens": 16, "suppress_tokens": list(range(3, 320)), "output_hidden_states": [2, -1]}
    plain = target.generate(prompt := PROMPT % 3, **options)
    out = target.generate(prompt, prompt_lookup_num_tokens=3, **options)
    assert_same(out, plain)
    assert min(out.accepted_tokens) == 1 < max(out.accepted_tokens)
    for index in (2, -1):
        states = [torch.cat([step[index] for step in run.hidden_states], 1) for run in (out, plain)]
        assert error(*states) < OUTPUT_TOLERANCE


def test_assistant_models(target, plain):
    twin = copy.deepcopy(target)
    twin.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    assert target.generate(PROMPT, assistant_model=twin, max_new_tokens=9, **DETAILS).accepted_tokens == [4, 4]

    # The twin's own state is rolled back too: were it not, it would go on guessing wrong after its first mistake.
    never = int(plain.sequences[0, 11])
    twin.get_output_embeddings().weight[never] = 0
    out = target.generate(PROMPT, assistant_model=twin, max_new_tokens=11, **DETAILS)
    assert_same(out, plain)
    assert out.accepted_tokens == [2, 4, 4]

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    stranger = AutoModelForCausalLM.from_config(Qwen3Config(vocab_size=320, num_hidden_layers=1, **sizes))
    inputs = batch_of([with_images(1, seed=1)]) | {"max_new_tokens": 4}
    assert torch.equal(target.generate(**inputs, assistant_model=stranger), target.generate(**inputs))


def test_a_guess_is_kept_or_replaced_so_as_to_give_the_wanted_distribution():
    torch.manual_seed(0)
    guessed, wanted = (torch.tensor(p).expand(100_000, -1) for p in ([0.6, 0.1, 0.3, 0.0], [0.2, 0.5, 0.0, 0.3]))
    tokens = _keep_or_replace(guesses := guessed.multinomial(1), guessed, wanted)
    assert torch.allclose(tokens.flatten().bincount() / 100_000, wanted[0], atol=0.007)  # four standard deviations
    assert (tokens == guesses).float().mean() == pytest.approx(0.3, abs=0.007)


def test_sampling_keeps_the_targets_distribution():
    kda = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 1, "head_dim": 8, "short_conv_kernel_size": 4}
    sizes = {"vocab_size": 3, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "q_lora_rank": 8}
    sizes |= {"kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
    model = randomize(KimiK3ForCausalLM(KimiK3TextConfig(**sizes, num_hidden_layers=2, linear_attn_config=kda)).eval())
    settings = {"num_hidden_layers": 1, "target_layer_ids": [0], "mask_token_id": 2, "block_size": 2, "markov_rank": 4}
    draft = randomize(K3DSparkModel(K3DSparkConfig(**sizes, **settings)).eval(), seed=1)

    prompt, replies, runs = torch.tensor([[0]]), torch.cartesian_prod(*[torch.arange(3)] * 4), 400
    logits = model(torch.cat([prompt.expand(81, 1), replies[:, :-1]], 1)).logits
    exact = (logits / 1.3).softmax(-1).gather(2, replies[..., None]).prod(1).view(3, 3, 3, 3)
    torch.manual_seed(0)
    counts, first_steps = torch.zeros_like(exact), set()
    options = {"do_sample": True, "temperature": 1.3, "max_new_tokens": 4, "return_dict_in_generate": True}
    for _ in range(runs):
        out = model.generate(prompt, assistant_model=draft, **options)
        counts[tuple(out.sequences[0, 1:])] += 1
        first_steps.add(out.accepted_tokens[0])
    assert first_steps == {1, 2, 3}
    for others in ((2, 3), (0, 3), (0, 1)):  # each pair of neighbouring tokens
        found, expected = counts.sum(others), runs * exact.sum(others)
        assert ((found - expected) ** 2 / expected).sum() < 26.1  # chi-squared with 8 degrees of freedom, p = 0.001


def test_blocks_compile_to_one_graph(target, drafts, plain, steer):
    config, graphs = compiling()
    steer(plain.sequences, [2, 7, 0, 4, 7])
    options = {"cache": StaticCache(target.config, 40), "compile_config": config, "max_new_tokens": 22}
    out = target.generate(PROMPT, assistant_model=drafts["gqa"], **options, **DETAILS)
    assert_same(out, plain)
    assert out.accepted_tokens == [3, 8, 1, 5, 4]
    assert len(graphs) == 1
    assert (
        graphs[0].code.count("torch.ops.kimi_hf.kda_step") == graphs[0].code.count("torch.ops.kimi_hf.mla_decode") == 2
    )


@pytest.mark.parametrize("placement", ["cpu", "disk", "device map"])
def test_offload_and_threads(placement, target, drafts, tmp_path):
    target.save_pretrained(tmp_path / "model")
    options, draft = {"expert_offload": placement, "expert_cache": "10KB"}, drafts["gqa"]
    if placement == "device map":
        parts = ["vision_tower", "mm_projector", "language_model.lm_head", "language_model.model.layers.1"]
        rest = [f"language_model.model.{name}" for name, _ in target.get_decoder().named_children() if name != "layers"]
        rest += [f"language_model.model.layers.{index}" for index in (0, 2, 3)]
        options = {
            "device_map": dict.fromkeys(rest, "cpu") | dict.fromkeys(parts, "disk"),
            "offload_folder": tmp_path / "a",
        }
        places = {name: "disk" if name == "layers" else "cpu" for name, _ in draft.named_children()}
        draft = load_draft(PlainDraft("gqa").save(tmp_path / "draft"), device_map=places, offload_folder=tmp_path / "b")
    model = type(target).from_pretrained(tmp_path / "model", **options)

    jobs = [{}, {"assistant_model": draft}, {"assistant_model": draft, "cache_implementation": "static"}]
    jobs = [
        job | {"input_ids": random_ids(1, 5 + seed, seed=seed), "max_new_tokens": 4} for seed, job in enumerate(jobs)
    ]
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda job: model.generate(**job, **DETAILS), jobs))
    for job, out in zip(jobs, results, strict=True):
        assert_same(out, target.generate(job["input_ids"], max_new_tokens=4, **DETAILS))


def test_threads_get_the_guesses_they_get_alone(target, drafts, proposals):
    def job(seed):
        target.generate(random_ids(1, 6, seed=seed), assistant_model=drafts["mla"], max_new_tokens=4)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(job, range(2)))
    job(0), job(1)
    together, alone = ({(*ids.tolist(), *guesses) for ids, guesses in part} for part in (proposals[:6], proposals[6:]))
    assert together == alone
    assert len(alone) == 6


@pytest.mark.parametrize("where", ["layers.2.self_attn.o_proj", "layers.3", "streamer"])
def test_an_interrupt_in_a_block_leaves_the_model_the_draft_and_the_cache_usable(where, target, drafts, plain, steer):
    steer(plain.sequences, [2])
    cache, streamer, calls = DynamicCache(), Streamer(), itertools.count()

    def interrupt(*_):
        if next(calls) == (6 if where == "streamer" else 2):  # in the second block
            raise KeyboardInterrupt

    module = torch.nn.Identity() if where == "streamer" else target.get_decoder().get_submodule(where)
    streamer.put = interrupt if where == "streamer" else streamer.put
    with module.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        target.generate(PROMPT, assistant_model=drafts["mla"], cache=cache, streamer=streamer, max_new_tokens=20)
    assert cache.get_seq_length() == 12
    out = target.generate(
        plain.sequences[:, :13], assistant_model=drafts["mla"], cache=cache, max_new_tokens=4, **DETAILS
    )
    assert error(torch.cat(out.logits), torch.cat(plain.logits[4:8])) < OUTPUT_TOLERANCE


def test_what_cannot_be_done_is_refused(target, drafts):
    for options, message in [
        ({"input_ids": random_ids(2, 4)}, "one prompt at a time"),
        ({"use_cache": False}, "needs a cache"),
        ({"num_beams": 2}, "`num_beams`"),
        ({"assistant_ensemble_weight": 0.5}, "`assistant_ensemble_weight`"),
        ({"synced_gpus": True}, "FSDP"),
        ({"cache": StaticCache(target.config, 10)}, "room for 10 tokens, not 11"),
    ]:
        with pytest.raises(ValueError, match=message):
            target.generate(**{"input_ids": PROMPT} | options, assistant_model=drafts["mla"], max_new_tokens=5)
