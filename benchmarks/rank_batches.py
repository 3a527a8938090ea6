"""Many texts at once on the rank: through the scheduler, `generate_batch` and the server. `bench` is the rank's."""

import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from unittest.mock import patch

from PIL import Image
from torch import Tensor
from transformers import DynamicCache, pipeline

from kimi_hf.cache.interface import adopt
from kimi_hf.cache.row_states import RowState, fill
from kimi_hf.generation.scheduler import Request, Scheduler

from .measuring import Row, device, peak_gigabytes
from .overheads import served
from .rank_model import processor_for
from .replies import CHECKED, LastSteps, now

_PROMPT, _REPLY = 24, 8  # tokens of each of many prompts
_PARAMETERS = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "line": {"type": "integer"}},
    "required": ["path", "line"],
    "additionalProperties": False,
}
# Being strict, they put every token under a grammar.
_TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": _PARAMETERS, "strict": True}}
    for name in ("read", "write", "search", "run")
]


class _Forced(Request):
    """A request that is made to answer with the rest of its `text`, and notes when each token came."""

    def __init__(self, text: Tensor, prompt: int) -> None:
        super().__init__({"input_ids": text[:prompt]}, len(text) - prompt)
        self.text, self.times, self.error, self.watch = text, [], None, lambda *_: None

    def adjust(self, scores: Tensor) -> Tensor:
        left = self.max_new_tokens - len(self.tokens) - 1
        self.watch(left, scores[0])
        return scores.scatter_(1, self.text[None, -1 - left, None], 1e9)

    def on_token(self, token: int, chance) -> bool:
        self.times.append(1e3 * time.perf_counter())
        return False

    def on_end(self, error: Exception | None) -> None:
        self.error = error


def steps(bench, texts: int, limit: float) -> Row:
    """Times the scheduler's steps in which all texts decode, and checks the first text's last ones."""
    sizes, model, scheduler = bench.sizes, bench.model, Scheduler(bench.model)
    if (runner := model.get_decoder()._runner) is not None:
        runner.forget()  # `choices` has those of the last capture with so many tokens, which must be this one's
    length = sizes.context + sizes.settling + sizes.timed + CHECKED
    first, *_ = requests = [_Forced(text, sizes.context) for text in bench.texts.new(texts, length)]

    def cache_of_first() -> DynamicCache:
        rows, cache = model.get_decoder()._runner.rows, adopt(DynamicCache(), model.config)
        seat = scheduler._batch._rows[0].held
        state = RowState(seat.length, rows.tokens(seat, 0, seat.length), rows.states(seat))
        fill(cache, state._replace(states={i: [x.clone() for x in pair] for i, pair in state.states.items()}), devices)
        return cache

    devices, last = [device()] * len(model.get_decoder().layers), LastSteps(bench.choices, texts)
    first.watch = partial(last.note, cache=cache_of_first)
    for request in requests:
        scheduler.submit(request)
    while scheduler.busy:
        scheduler.turn()
    for error in filter(None, (x.error for x in requests)):
        raise error
    times = first.times[-CHECKED - 2 - sizes.timed : -CHECKED - 1]
    if max(x.times[0] for x in requests) > times[0]:
        raise RuntimeError("Prompts were still being read among the steps that are timed")
    row = Row(f"A scheduler's step of {texts}", (times[-1] - times[0]) / sizes.timed, limit=limit, target=f"{limit} ms")
    return last.check(row, model, first.text, bench.reference)


def many_prompts(bench) -> Iterator[Row]:
    def run(count: int) -> tuple[float, float]:
        prompts, start = bench.texts.new(count, _PROMPT).tolist(), now()
        peak = peak_gigabytes(lambda: _answer(bench.model, prompts, max_new_tokens=_REPLY))
        return now() - start, peak

    _, few, many = (run(bench.sizes.few_prompts * times) for times in (1, 1, 10))
    name = f"`generate_batch` on {10 * bench.sizes.few_prompts} prompts"
    yield Row(name, many[0], limit=10 * few[0], target="10 x", peer="a tenth of them", peer_value=few[0])
    yield Row("Its peak memory", many[1], "GB", limit=few[1], target="no more", peer="the same", peer_value=few[1])


def _answer(model, prompts: list[list[int]], **options) -> None:
    if failed := [x.error for x in model.generate_batch(prompts, **options).values() if x.error]:
        raise RuntimeError(failed[0])


def _reply_length(sizes) -> int:
    """Gives each stream's tokens, which allow for the steps that the first take while other prompts are read."""
    return sizes.settling + sizes.timed + 4 * sizes.streams


def timed_reply(bench, rows: int, tokens: int, answer: Callable[[], object]) -> tuple[float, float]:
    """Gives the wait until all rows decode, and then their mean step. Each is routed as a text, whatever is sampled."""
    sizes, marks = bench.sizes, []
    texts = bench.texts.new(1 << (rows - 1).bit_length(), tokens)  # a step's rows are filled up

    def embed(ids: Tensor) -> Tensor:
        if ids.shape[1] > 1 or len(ids) < rows:
            return bench.texts.table[bench.texts.new(*ids.shape)]
        marks.append(1e3 * time.perf_counter())
        return bench.texts.table[texts[: len(ids), len(marks) - 1, None]]

    with patch.object(bench.texts, "embed", embed):
        start = now()
        answer()
    return marks[0] - start, statistics.mean(b - a for a, b in pairwise(marks[sizes.settling :][: sizes.timed + 1]))


def through_the_pipeline(bench) -> Row:
    """Times a chat about a picture against `generate` on the processor's inputs."""
    model, tokens, processor = bench.model, _reply_length(bench.sizes), processor_for(bench.model.config)
    picture = Image.effect_noise((bench.sizes.picture,) * 2, 64).convert("RGB")
    chat = [{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": "What is it?"}]}]
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    ).to(device())
    plain = partial(model.generate, **inputs, max_new_tokens=tokens)
    ask = partial(pipeline("image-text-to-text", model=model, processor=processor), text=chat, max_new_tokens=tokens)
    _, (plain_wait, plain_step), (wait, step) = (timed_reply(bench, 1, tokens, x) for x in (ask, plain, ask))
    details = {"the wait": wait, "the peer's wait": plain_wait, "tokens": inputs["input_ids"].numel()}
    return Row("A step through the pipeline", step, peer="`generate`", peer_value=plain_step, details=details)


def through_the_server(bench) -> Row:
    """Times the server against `generate_batch`. Both sample as Moonshot's API does by default."""
    sizes, model = bench.sizes, bench.model
    tokens, tokenizer = _reply_length(sizes), processor_for(model.config).tokenizer
    chats = [[{"role": "user", "content": f"Question {number}."}] for number in range(sizes.streams)]
    prompts = [tokenizer.apply_chat_template(x, tools=_TOOLS, add_generation_prompt=True)["input_ids"] for x in chats]
    sampling = {"do_sample": True, "temperature": 1.0, "top_p": 0.95, "top_k": 0}
    _, plain = timed_reply(
        bench, sizes.streams, tokens, partial(_answer, model, prompts, max_new_tokens=tokens, **sampling)
    )

    def ask(messages: list[dict]) -> None:
        body = {"messages": messages, "tools": _TOOLS, "max_tokens": tokens, "logprobs": True, "top_logprobs": 5}
        chunks = post("/v1/chat/completions", body)
        if chunks[-1]["usage"]["completion_tokens"] != tokens:
            raise RuntimeError(f"A reply ended early: {chunks[-2:]}")

    with served(model, tokenizer) as post, ThreadPoolExecutor(sizes.streams) as clients:
        _, step = timed_reply(bench, sizes.streams, tokens, lambda: list(clients.map(ask, chats)))
    name = f"A step of {sizes.streams} streams through the server"
    return Row(name, step, limit=1.1 * plain, target="10%", peer="`generate_batch`", peer_value=plain)
