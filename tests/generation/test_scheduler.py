"""Rows that join and leave a batch have the tokens that they have alone."""

import random
from collections import Counter
from functools import partial

import pytest
import torch

import kimi_hf
from kimi_hf.generation import scheduler as scheduling
from kimi_hf.generation import warming_up
from kimi_hf.generation.batch import Batch
from kimi_hf.generation.scheduler import Scheduler
from kimi_hf.generation.step_graphs import Graphs
from kimi_hf.generation.token_choice import BadLogits, Sampler, choose
from kimi_hf.models.dspark.proposer_dspark import DraftProposer
from tests.ascend.stand_in import run_on_stand_ins
from tests.generation.batches import Watched, alone, check_traffic, run_all
from tests.generation.scenarios import CASES, load
from tests.support import random_ids


@pytest.fixture(scope="module")
def model(folder):
    return load(folder, "cpu")


@pytest.fixture
def calls(monkeypatch):
    """The name and the arguments of each pass."""
    made = []
    for name in ("read", "read_together", "step", "park"):
        stock = getattr(Batch, name)

        def watched(self, *arguments, name=name, stock=stock):
            made.append((name, *arguments))
            return stock(self, *arguments)

        monkeypatch.setattr(Batch, name, watched)
    return made


@pytest.fixture
def small_pieces(monkeypatch):
    for name, value in (("PREFILL_CHUNK", 64), ("_LONGEST_CHUNK", 64), ("_TOKENS_A_STEP", 16), ("_SHORT", 48)):
        monkeypatch.setattr(scheduling, name, value)


def text(length, number=0, new=4, **options):
    return Watched({"input_ids": random_ids(1, length, seed=number)}, new, **options)


@pytest.mark.parametrize(
    ("name", "seed"),
    [("resident", 0), ("resident", 1), ("offloaded", 2), ("adapted", 3), ("k31", 4), ("k25", 5), ("dots", 6)],
)
def test_each_row_has_the_tokens_that_it_has_alone(folder, name, seed, small_pieces):
    model = load(folder, "cpu", CASES[name])
    model = model.get_base_model() if name == "adapted" else model
    check_traffic(model, seed, pictures=name not in ("k25", "dots"), most_rows=5, most_tokens=(640, None)[seed % 2])
    assert model.get_decoder()._runner.rows.is_empty


@pytest.mark.parametrize("name", ["resident", "k31 draft offloaded"])
def test_a_draft_changes_no_token(folder, name, small_pieces, calls, monkeypatch):
    """The first guesses are made right, so that rows keep different numbers of a step's tokens."""
    model, draw, propose = load(folder, "cpu", CASES[name]), random.Random(0), DraftProposer.propose
    requests = [text(20 + 30 * n, n, 14, sampler=Sampler(n % 2), seed=n) for n in range(3)]
    expected = {x.inputs["input_ids"].shape[1]: alone(model, x) for x in requests}

    def steered(self, ids, mask):
        guesses, _ = propose(self, ids, mask)
        length = max(x for x in expected if x <= self.read)
        right = expected[length][self.read - length + 1 :][: min(draw.randrange(8), guesses.shape[1])]
        guesses[0, : len(right)] = torch.tensor(right, dtype=torch.int64)
        return guesses, None

    monkeypatch.setattr(DraftProposer, "propose", steered)
    run_all(Scheduler(model, kimi_hf.load_draft(folder / "draft")), *requests)
    assert [x.tokens for x in requests] == list(expected.values())
    steps = [call[2] for call in calls if call[0] == "step"]
    assert any(len(blocks) > 1 and max(map(len, blocks)) > 1 for blocks in steps)
    assert sum(map(len, steps)) < 3 * 13


def test_a_poor_draft_rests_in_a_batch(folder, model, calls):
    run_all(Scheduler(model, kimi_hf.load_draft(folder / "draft")), *(text(5, n, 24) for n in range(6)))
    assert {len(block) for call in calls[-8:] for block in call[2]} == {1}


def captured_traffic(folder, name):
    replays, replay = [], Graphs.replay
    Graphs.replay = lambda self: replays.append(self) or replay(self)
    model, draft = load(folder, "npu:0", CASES[name]), None
    if "draft" in name:
        draft = kimi_hf.load_draft(folder / "draft", device_map="npu:0")
    check_traffic(model, 0, 6, draft=draft, reference=load(folder, "cpu", CASES[name]), most_rows=4)
    runner = model.get_decoder()._runner
    return runner.failed, len(replays), {key[1][0][0][0] for key in runner.captures}


@pytest.mark.parametrize("name", ["draft offloaded", pytest.param("dots", marks=pytest.mark.slow)])
def test_so_it_is_on_captured_graphs(folder, name):
    failed, replays, row_counts = run_on_stand_ins(captured_traffic, folder, name)
    assert not failed
    assert replays > 3
    assert max(row_counts) > 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resident", "draft offloaded", "k31", "k25", "dots"])
def test_so_it_is_on_a_gpu(folder, name):
    model = load(folder, "cuda:0", CASES[name]._replace(spread=False))
    draft = kimi_hf.load_draft(folder / "draft", device_map="cuda:0") if "draft" in name else None
    check_traffic(model, 0, draft=draft, most_rows=5)
    assert model.get_decoder()._runner.captures


def after_warming_up(folder, batched):
    model = load(folder, "npu:0", CASES["offloaded"])
    warming_up._PROMPTS, warming_up._ROWS, warming_up.MOST_ROWS = (2, 33, 65), (1,), 4
    hot_set = model.get_decoder()._offloaded[0].hot.budget.hot_set

    def captures_anew(call):
        before = list((captures := model.get_decoder()._runner.captures).values())
        call()
        return not captures or any(all(x is not y for y in before) for x in captures.values())

    one = partial(model.generate, random_ids(1, 7).to("npu:0"), max_new_tokens=4)
    many = partial(model.generate_batch, [[1, 2], [3], [4, 5, 6]], max_new_tokens=3)
    model.warm_up(batched=batched)
    counted = hot_set.uses.sum()
    return counted, captures_anew(one), batched and captures_anew(many)


@pytest.mark.slow
@pytest.mark.parametrize("batched", [False, True])
def test_after_its_warm_up_no_call_captures_and_no_expert_is_favoured(folder, batched):
    """After a batch's warm-up, `generate` captures its own steps, and leaves the batch's."""
    assert run_on_stand_ins(after_warming_up, folder, batched) == (0, batched, False)


def test_rows_with_one_prompt_read_it_once(model, calls):
    requests = run_all(Scheduler(model), *(text(30, sampler=Sampler(1.0), seed=n, kept=True) for n in range(4)))
    assert [call[0] for call in calls] == ["read", "step", "step", "step"]
    assert len({tuple(x.tokens) for x in requests}) == 4


def test_short_prompts_share_a_pass(model, calls):
    run_all(Scheduler(model), *(text(5 + n, n, 2) for n in range(9)))
    assert [(call[0], len(call[1])) for call in calls] == [("read_together", 9), ("step", 9)]


def test_a_short_request_ends_while_a_long_prompt_is_read(model, small_pieces):
    scheduler, long, short = Scheduler(model), text(1000), text(3, new=6)
    scheduler.submit(long)
    scheduler.turn()
    scheduler.submit(short)
    while not short.ended:
        scheduler.turn()
    assert (len(short.tokens), long.tokens) == (6, [])
    scheduler.close()


def test_rows_that_outgrow_the_budget_wait_and_go_on(model, calls):
    requests = run_all(Scheduler(model, most_tokens=384), *(text(105, n, 12) for n in range(4)))
    assert max(len(call[1]) for call in calls if call[0] == "step") == 3
    assert any(call[0] == "park" for call in calls)
    assert [x.tokens for x in requests] == [alone(model, x) for x in requests]


@pytest.mark.parametrize("lengths", [(200, 200), (230, 230), (600,)], ids=["full", "one is parked", "beyond it"])
def test_a_short_request_ends_beside_long_ones_that_fill_the_budget(model, monkeypatch, lengths):
    monkeypatch.setattr(scheduling, "_SMALL", 1 / 4)
    scheduler, long = Scheduler(model, most_tokens=512), [text(x, n, 24) for n, x in enumerate(lengths)]
    for request in long:
        scheduler.submit(request)
    while len(long[0].tokens) < 14:
        scheduler.turn()
    scheduler.submit(short := text(3))
    while not short.ended:
        scheduler.turn()
    assert not any(x.ended for x in long)
    run_all(scheduler)
    assert [x.tokens for x in (short, *long)] == [alone(model, x) for x in (short, *long)]


def test_a_bad_prompt_fails_alone(model):
    picture = {"input_ids": torch.tensor([[1, model.config.image_token_id]])}
    grid = {"image_grid_thw": torch.tensor([[1, 4, 4]])}
    bad = {
        "no tokens": {"input_ids": torch.zeros(1, 0)},
        "outside the vocabulary": {"input_ids": torch.tensor([[10**6]])},
        "one row of integers": {"input_ids": random_ids(2, 3)},
        "no images were passed": picture,
        "1 image placeholders": picture | grid | {"pixel_values": torch.zeros(16, 3, 14, 14)},
        "NaN": {"input_ids": picture["input_ids"].repeat_interleave(torch.tensor([1, 4]), 1), **grid}
        | {"pixel_values": torch.full((16, 3, 14, 14), torch.nan)},
    }
    scheduler, good, failing = Scheduler(model), text(9, new=12), [Watched(inputs, 3) for inputs in bad.values()]
    for request in (good, *failing):
        scheduler.submit(request)
    (later,) = run_all(scheduler, text(9, 1))
    assert all(cause in str(request.error) for cause, request in zip(bad, failing, strict=True))
    assert isinstance(failing[-1].error, BadLogits)
    assert [good.tokens, later.tokens] == [alone(model, good), alone(model, later)]
    assert run_all(scheduler, text(9, 1))[0].tokens == later.tokens  # in the pages that held NaNs


def conversation(*parts, **options):
    return Watched(
        {"input_ids": torch.cat([torch.as_tensor(x).view(1, -1) for x in parts], 1)}, 5, kept=True, **options
    )


@pytest.mark.parametrize("name", ["resident", "k25", "dots"])
def test_a_preamble_is_read_once_and_a_turn_reads_only_what_is_new(folder, name):
    scheduler, preamble = Scheduler(model := load(folder, "cpu", CASES[name])), random_ids(70)
    turns = run_all(scheduler, *(conversation(preamble, [n] * 6) for n in range(4)))
    assert [x.cached_tokens for x in turns] == [0, 70, 70, 70]
    later = run_all(scheduler, *(conversation(x.inputs["input_ids"], x.tokens, [9, 9]) for x in turns))
    assert [x.cached_tokens for x in later] == [80] * 4
    assert [x.tokens for x in later] == [alone(model, x) for x in later]


def test_other_salts_and_other_weights_share_nothing(folder):
    scheduler = Scheduler(model := load(folder, "cpu"))
    (first,) = run_all(scheduler, conversation(random_ids(40), salt="a"))
    ids = first.inputs["input_ids"], first.tokens, [1]
    assert [run_all(scheduler, conversation(*ids, salt=salt))[0].cached_tokens for salt in "ba"] == [0, 44]
    model.get_decoder().layers[0].self_attn.o_proj.weight.data.mul_(2)
    (changed,) = run_all(scheduler, conversation(*ids, salt="a"))
    assert (changed.cached_tokens, changed.tokens) == (0, alone(model, changed))


def test_what_a_cancelled_request_has_read_is_kept(model, small_pieces):
    scheduler, first = Scheduler(model), conversation(random_ids(256))
    scheduler.submit(first)
    scheduler.turn()
    scheduler.turn()
    first.cancelled = True
    scheduler.turn()
    (again,) = run_all(scheduler, conversation(random_ids(256)))
    assert (again.cached_tokens, again.tokens) == (128, alone(model, again))


def test_draws_follow_the_distribution():
    scores = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().expand(4000, -1)
    counts = Counter(choose(scores, [Sampler(1.0, top_p=0.9)] * 4000, range(4000)).tolist())
    assert [counts[x] / 4000 for x in range(4)] == pytest.approx([0.5 / 0.95, 0.3 / 0.95, 0.15 / 0.95, 0], abs=0.025)
