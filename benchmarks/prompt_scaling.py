"""How time and memory grow from a usual input to one ten times as large. It needs no device.

    python -m benchmarks.prompt_scaling [--only processors|models|data]

Time is the least CPU time of three runs. Memory is the peak of Python's and NumPy's allocations in one more, plus the
peak of torch's tensors in another.
"""

import argparse
import functools
import gc
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import AutoModelForImageTextToText, AutoProcessor, logging

from kimi_hf import ConversationCollator, KimiK3ImageProcessor, KimiK3Processor, KimiK3Tokenizer, read_conversations
from kimi_hf.demo.pictures import MODEL_FOLDER
from kimi_hf.layers.mla import LatentAttention
from tests.processing.relatives.folders import WRITE_RELEASE, moving_frames, part, tone, user, video_bytes, write_whole
from tests.processing.samples import file_bytes, picture, reply_ids, write_vocabulary
from tests.tensor_memory import NewTensors
from tests.training.samples import WITH_TOOLS, record, write_lines

Case = tuple[str, int, Callable[[int], Callable[[], object]]]  # a name, the usual size, and size -> work

_SENTENCE = "The quick brown fox, 敏捷的狐狸, jumps 12 times. "


class _AttentionClock:
    """The CPU time of the forward passes of the decoders' attention over earlier tokens. KDA is not counted."""

    seconds = 0.0

    def watch(self, model: Any) -> None:
        for layer in model.get_decoder().layers:
            if isinstance(layer.self_attn, LatentAttention):
                layer.self_attn.register_forward_pre_hook(lambda *_: self._add(-time.process_time()))
                layer.self_attn.register_forward_hook(lambda *_: self._add(time.process_time()))

    def _add(self, seconds: float) -> None:
        self.seconds += seconds


_ATTENTION = _AttentionClock()


def _turns(count: int) -> list[dict[str, Any]]:
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"text": _SENTENCE}}}
    asking = {"role": "assistant", "content": _SENTENCE, "tool_calls": [call]}
    return [*user(_SENTENCE), asking, {"role": "tool", "tool_call_id": "1", "content": _SENTENCE}] * (count // 3)


def _results(count: int) -> list[dict[str, Any]]:
    calls = [{"id": str(index), "function": {"name": "f", "arguments": {}}} for index in range(count)]
    answers = ([{"role": "tool", "tool_call_id": call["id"], "content": "1"}, *user("Go on")] for call in calls)
    return [{"role": "assistant", "tool_calls": calls}, *(message for pair in answers for message in pair)]


def _prompt_cases(processor: Any) -> Iterator[Case]:
    def chat(make: Callable[[int], Any], **options: Any) -> Callable[[int], Callable[[], object]]:
        return lambda size: functools.partial(processor, messages=make(size), **options)

    photo = part("image", file_bytes(picture(320, 240), "JPEG"))
    yield "characters of prose", 20_000, chat(lambda n: user(_SENTENCE * (n // len(_SENTENCE))))
    yield "spaces", 20_000, chat(lambda n: user("<" + " " * n + "a"))
    yield "letters of one word", 20_000, chat(lambda n: user("ab" * (n // 2)))
    yield "control spellings", 2_000, chat(lambda n: user("<think><|open|>" * (n // 2)))
    yield "messages, with masks", 150, chat(_turns, add_generation_prompt=False, return_assistant_tokens_mask=True)
    yield "results of one turn's calls", 300, chat(_results)
    yield "images", 8, chat(lambda n: user(*[photo] * n))
    kinds = getattr(processor, "media_kinds", ())
    if "video" in kinds:
        yield "seconds of video", 60, chat(lambda n: user(part("video", video_bytes(moving_frames(2) * n, rate=2))))
    if "audio" in kinds:
        yield "seconds of audio", 60, chat(lambda n: user(part("audio", tone(n))))


def _reply_cases(tokenizer: KimiK3Tokenizer) -> Iterator[Case]:
    def parse(make: Callable[[int], dict[str, Any]]) -> Callable[[int], Callable[[], object]]:
        return lambda n: functools.partial(
            tokenizer.parse_response, reply_ids(tokenizer, {"role": "assistant", **make(n)})[1]
        )

    def raw(make: Callable[[int], str]) -> Callable[[int], Callable[[], object]]:
        return lambda n: functools.partial(tokenizer.parse_response, make(n))

    yield "characters of a reply", 20_000, parse(lambda n: {"content": _SENTENCE * (n // len(_SENTENCE))})
    yield "tool calls in a reply", 50, parse(lambda n: {"tool_calls": _turns(3)[1]["tool_calls"] * n})
    yield "characters of an unclosed tag", 20_000, raw(lambda n: "<|open|>call" + ' a="' * (n // 8) + " a" * (n // 4))


def _model_cases(folder: Path) -> Iterator[Case]:
    """Yields the cases that go from messages to tokens, or to gradients."""
    processor = AutoProcessor.from_pretrained(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
    model.config.get_text_config().max_position_embeddings = 2**20
    model.generation_config.update(eos_token_id=None, do_sample=False)
    _ATTENTION.watch(model)
    collator = ConversationCollator(processor)

    def answer(messages: Any, tokens: int = 1) -> Callable[[], object]:
        return lambda: model.generate(**processor(messages=messages), max_new_tokens=tokens)

    def learn(records: Any) -> Callable[[], object]:
        return lambda: (model(**collator(records)).loss.backward(), model.zero_grad())

    photo = file_bytes(picture(112, 112), "JPEG")
    yield "tokens of a prompt", 300, lambda n: answer(user("#" * n))
    yield "images of a prompt", 8, lambda n: answer(user(*[part("image", photo)] * n))
    yield "tokens of a reply", 10, lambda n: answer(user("#"), n)
    yield "records of a training step", 2, lambda n: learn([record([photo])] * n)


def _data_cases(processor: Any, folder: Path) -> Iterator[Case]:
    collator = ConversationCollator(processor)
    picture(112, 112).save(folder / "photo.jpg")

    def read(count: int) -> Callable[[], Any]:
        records = [record(["photo.jpg"], answer=_SENTENCE * 10), WITH_TOOLS] * (count // 2)
        return functools.partial(read_conversations, write_lines(folder / f"{count}.jsonl", records), collator)

    def epoch(count: int) -> Callable[[], object]:
        data = read(count)()
        return lambda: sum(collator(data[start : start + 8])["input_ids"].numel() for start in range(0, count, 8))

    yield "records read and checked", 16, read
    yield "records of an epoch, in batches of 8", 16, epoch
    yield "records of one batch", 8, lambda n: functools.partial(collator, read(n)())


def _measure(work: Callable[[], object]) -> tuple[float, float, int]:
    """Gives the seconds, the seconds without attention, and the bytes that `work` takes."""
    times = []
    gc.freeze()  # or the larger run alone pays for a sweep of all that torch and transformers have imported
    for _ in range(3):
        start, _ATTENTION.seconds = time.process_time(), 0.0
        work()
        times.append((seconds := time.process_time() - start, seconds - _ATTENTION.seconds))
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with NewTensors() as tensors:
        work()
    return *min(times), peak + tensors.peak


def _processors(scratch: Path) -> Iterator[tuple[str, Case]]:
    k3 = KimiK3Processor(KimiK3ImageProcessor(), KimiK3Tokenizer(write_vocabulary(scratch / "tiktoken.model")))
    yield from (("k3", case) for case in (*_prompt_cases(k3), *_reply_cases(k3.tokenizer)))
    for family, write in WRITE_RELEASE.items():
        (scratch / family).mkdir()
        yield from ((family, case) for case in _prompt_cases(AutoProcessor.from_pretrained(write(scratch / family))))


def _whole_folders(scratch: Path) -> dict[str, Path]:
    return {"k3": MODEL_FOLDER} | {family: write_whole(family, scratch / f"whole {family}") for family in WRITE_RELEASE}


def _models(scratch: Path) -> Iterator[tuple[str, Case]]:
    for family, folder in _whole_folders(scratch).items():
        yield from ((family, case) for case in _model_cases(folder))


def _data(scratch: Path) -> Iterator[tuple[str, Case]]:
    for family, folder in _whole_folders(scratch).items():
        yield from ((family, case) for case in _data_cases(AutoProcessor.from_pretrained(folder), scratch))


def main() -> None:
    sections = {"processors": _processors, "models": _models, "data": _data}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    chosen = parser.parse_args().only
    logging.disable_progress_bar()
    print("| Family | Input | Usual size | ms | MB | Time at 10x | Without attention | Memory at 10x |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for family, (name, size, prepare) in (case for key in chosen for case in sections[key](Path(scratch))):
            usual, large = _measure(prepare(size)), _measure(prepare(10 * size))
            ratios = (more / less for less, more in zip(usual, large, strict=True))
            figures = " | ".join(f"{figure:.1f}" for figure in (usual[0] * 1e3, usual[2] / 1e6, *ratios))
            print(f"| {family} | {name} | {size:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
