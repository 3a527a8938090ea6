"""`kimi-hf generate --input`: answers a file of prompts together, writes each answer as it comes, and resumes."""

import hashlib
import json
import os
import queue
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from filelock import FileLock, Timeout
from tqdm import tqdm

from ..converting.journal import replacing
from ..generation.scheduler import MOST_ROWS
from ..serving.engine import End, Engine, EngineEnded, Job
from ..serving.requests import Requests
from ..serving.translations import image_part
from ..terminal import plain
from .loading import image_url

_AT_ONCE = 4 * MOST_ROWS  # prompts that are encoded and not yet answered
_TEXT: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace"}


class Line(NamedTuple):
    number: int
    key: str  # a digest of the line and the settings, by which its answer is known
    text: str


class PromptFile:
    def __init__(self, path: Path, requests: Requests, defaults: Mapping[str, Any], settings: object) -> None:
        """`defaults` fill in each line's request. Answers count only under the same `settings`."""
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is read more than once, so it must be a file, and not a pipe or a folder")
        self._path, self._requests, self._defaults, self._settings = path, requests, defaults, [settings, defaults]
        self.failed: set[int] = set()

    def lines(self) -> Iterator[Line]:
        copies: Counter[str] = Counter()
        try:
            with self._path.open(encoding="utf-8-sig") as file:
                for number, text in enumerate(map(str.strip, file), 1):
                    if text:
                        key = hashlib.sha256(json.dumps([text, self._settings]).encode()).hexdigest()[:16]
                        copies[key] += 1
                        yield Line(number, f"{key}-{copies[key]}", text)
        except UnicodeDecodeError as error:
            raise ValueError(f"{self._path} is not UTF-8 text ({error.reason}). Save it as UTF-8") from None

    def jobs(self, line: Line) -> tuple[dict[str, Any], list[Job]]:
        """Gives the start of the line's record, and a job for each answer that it asks for."""
        body = json.loads(line.text)
        body = {"prompt": body} if isinstance(body, str) else body
        if not isinstance(body, dict) or ("prompt" in body) == ("messages" in body):
            raise ValueError("It must be a text, or an object with either `prompt` or `messages`")
        record = {"line": line.number} | ({"id": body.pop("id")} if "id" in body else {})
        if "prompt" in body:
            text, images = body.pop("prompt"), body.pop("images", [])
            if not isinstance(text, str) or not isinstance(images, list) or not (text.strip() or images):
                raise ValueError("`prompt` must be a text that is not empty, and `images` a list")
            body["messages"] = [
                {"role": "user", "content": [*map(self._image, images), {"type": "text", "text": text}]}
            ]
        if body.get("n", 1) != 1 or body.get("logprobs"):
            raise ValueError("`n` and `logprobs` are for the server. For several answers, repeat the line")
        thinks = body.keys() & {"reasoning_effort", "thinking", "enable_thinking", "chat_template_kwargs"}
        defaults = {name: x for name, x in self._defaults.items() if not (thinks and name == "reasoning_effort")}
        return record, self._requests.chat(defaults | body)

    def _image(self, name: object) -> dict[str, Any]:
        if not isinstance(name, str):
            raise ValueError("Each of `images` must be a path or a URL")
        if not name.startswith(("http://", "https://", "data:")):
            folder = self._path.resolve().parent
            if not (path := (folder / name).resolve()).is_relative_to(folder) or not path.is_file():
                raise ValueError(f"The image {name} is no file inside {folder}")
            name = image_url(path)
        return image_part(name)

    def report(self, line: Line, error: Exception) -> None:
        cause = f"It is not JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
        tqdm.write(plain(f"{self._path}, line {line.number}: {cause}"), file=sys.stderr)
        self.failed.add(line.number)

    def usable(self, line: Line) -> tuple[dict[str, Any], list[Job]] | None:
        try:
            return self.jobs(line)
        except (ValueError, OSError, RecursionError) as error:
            self.report(line, error)
            return None


def answer_file(prompts: PromptFile, output: Path, load: Callable[[], Engine]) -> None:
    """Answers the lines that `output` lacks. Bad ones are found before the load, and the next run tries them again."""
    if not (keys := {line.key: line.number for line in prompts.lines()}):
        raise ValueError("The file has no prompts")
    with _opened(output, keys) as (file, done):
        checked = (x for x in tqdm(prompts.lines(), "Checking", len(keys), delay=1) if x.key not in done)
        if left := {line.key for line in checked if prompts.usable(line)}:
            with tqdm(desc="Answering", total=len(done) + len(left), initial=len(done), unit=" prompts") as bar:
                engine = load()
                bar.unpause()
                for record in _answers(engine, prompts, (line for line in prompts.lines() if line.key in left)):
                    _write(record, file)
                    bar.update()
    if count := len(prompts.failed):
        raise ValueError(
            f"{count} of {len(keys)} prompts failed. Mend them and run this again: {output} keeps the others"
        )


@contextmanager
def _opened(output: Path, keys: Mapping[str, int]) -> Iterator[tuple[TextIO, set[str]]]:
    """Opens the output for appending, and gives it with the keys that it has. `keys` has each prompt's line number."""
    lock = FileLock(f"{output}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ValueError(f"Another run is writing {output}") from None
    try:
        done, whole, moved = set[str](), 0, False
        with output.open("rb") if output.exists() else open(os.devnull, "rb") as old:
            for text in old:
                cut_short = not text.endswith(b"\n") and text.startswith(b'{"key": "'[: len(text)])
                if not cut_short:  # as by a kill
                    done.add(key := (record := _record_of(text, keys, output))["key"])
                    whole, moved = whole + len(text), moved or record.get("line") != keys[key]
        if output.exists():
            os.truncate(output, whole)
        if moved:
            _renumber(output.resolve(), keys)
        with output.open("a", **_TEXT) as file:
            yield file, done
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


def _renumber(output: Path, keys: Mapping[str, int]) -> None:
    """Rewrites the answers' line numbers, since prompts move when a line before them is deleted or added."""
    with output.open("rb") as old, replacing(output) as part, part.open("w", **_TEXT) as new:
        shutil.copymode(output, part)
        for record in map(json.loads, old):
            _write(record | {"line": keys[record["key"]]}, new)


def _write(record: dict[str, Any], file: TextIO) -> None:
    print(json.dumps(record, ensure_ascii=False), file=file, flush=True)


def _record_of(text: bytes, keys: Mapping[str, int], output: Path) -> dict[str, Any]:
    try:
        if (record := json.loads(text))["key"] in keys:
            return record
    except (ValueError, KeyError, TypeError):
        pass
    raise ValueError(f"{output} holds something other than answers to these prompts and options. Name another --output")


def _answers(engine: Engine, prompts: PromptFile, lines: Iterator[Line]) -> Iterator[dict[str, Any]]:
    """Yields each answer as it ends. The engine has its own thread, so that encoding prompts holds no step up."""
    woken, running = queue.SimpleQueue[Job](), dict[Job, tuple[Line, dict[str, Any]]]()
    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(engine.run)
        try:
            while (line := next(lines, None) if len(running) < _AT_ONCE else None) or running:
                if line is not None and (found := prompts.usable(line)) is not None:
                    record, (job,) = found
                    running[job], job.wake = (line, {"key": line.key} | record), partial(woken.put, job)
                    try:
                        engine.submit(job)
                    except EngineEnded as error:
                        job.emit(error)  # behind the answers that were finished
                while not woken.empty() or (line is None and running):
                    if isinstance(event := (job := woken.get()).events.get(), End):
                        usage = {"prompt_tokens": job.prompt_tokens, "completion_tokens": event.tokens}
                        ending = {"message": event.message, "finish_reason": event.finish_reason, "usage": usage}
                        yield running.pop(job)[1] | ending
                        break
                    if isinstance(event, EngineEnded):  # which is no fault of this line's
                        raise serving.exception() or event
                    if isinstance(event, Exception):
                        prompts.report(running.pop(job)[0], event)
                        break
        finally:
            engine.close()
