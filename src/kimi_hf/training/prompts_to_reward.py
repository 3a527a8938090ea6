"""GRPO's records: a prompt, which is read and encoded as a conversation is, and columns for the reward functions."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from ..layers.loss import IGNORED
from ..processing.batches import Sample
from .collator import BatchShape, ConversationCollator, Measure, naming
from .data import ReadConversation
from .layouts import is_answer, pop_prompt, read_columns
from .records import MOVED_COLUMNS, Record, is_image, media_parts_of, parts_of
from .rewards import FROM_TRL, Reward, accepted_answers, columns_for, exact_answer

_ANSWERS = ("answer", "ground_truth", "solution", "response", "output", "completion")  # the first is the `answer`
_ANY_ANSWER = {"role": "assistant", "reasoning_content": "?", "content": "?"}  # which leaves thinking as it is set


class PromptCollator(ConversationCollator):
    """`max_length` bounds a prompt, which is never cut. A completion takes up to `completion_length` more tokens."""

    _batch_shape = BatchShape(generates=True)

    def __init__(self, processor: Any, rewards: Sequence[Reward], completion_length: int, **options: Any) -> None:
        super().__init__(processor, **options)
        self._completion_length = completion_length
        # The functions themselves are not kept: the data, which refers to this object, is pickled for the ranks.
        self._columns = {reward.__name__: columns_for(reward) for reward in rewards}
        self._compares_answers = exact_answer in rewards

    def _read_example(self, record: Any, ignored: Collection[str], read: ReadConversation) -> tuple[Any, list[str]]:
        columns, named = read_columns(record, ignored)
        chat, prompt = pop_prompt(columns)
        passed = {key: x for key, x in record.items() if key not in (*MOVED_COLUMNS, *FROM_TRL)} | {
            "answer": next((columns[key] for key in _ANSWERS if key in columns), None)
        }
        ends_answered = bool(prompt) and is_answer(prompt[-1])
        if not prompt[: -1 if ends_answered else None]:
            raise ValueError(f"--method grpo needs a `prompt`. The record has the keys {list(record)!r:.200}.")
        for_rewards = {*_ANSWERS, *(name for own in self._columns.values() for name in own)} - {*MOVED_COLUMNS, "tools"}
        rest = {key: x for key, x in columns.items() if key not in for_rewards}
        fields, left_out = read(rest | {chat: prompt if ends_answered else [*prompt, _ANY_ANSWER]})
        *messages, last = fields["messages"]
        if ends_answered and passed["answer"] is None:
            passed["answer"] = "".join(x.get("text") or "" for x in parts_of(last)) or last.get("content") or None
        if not all(is_image(part) for message in messages for part in media_parts_of(message)):
            raise ValueError("--method grpo takes images, and no videos or sounds.")
        for reward, own in self._columns.items():
            passed |= {name: columns[name] for name in own if name in columns and name != "answer"}
            if missing := [name for name, needed in own.items() if needed and passed.get(name) in (None, "")]:
                raise ValueError(f"The record has no `{missing[0]}`, which the reward function {reward} takes.")
        if self._compares_answers and not accepted_answers(passed["answer"]):
            raise ValueError(f"The answer is {passed['answer']!r:.60}, and exact_answer needs a text or a number.")
        return {"conversation": fields | {"messages": messages}, "columns": passed}, [*named, *left_out]

    def encode(self, record: Record) -> dict[str, Any]:
        """Gives the processor's output for one prompt."""
        with naming(record):
            options = self._given_options(fields := record["conversation"])
            if not hasattr(self.processor, "tokenizer") and any(map(media_parts_of, fields["messages"])):
                raise ValueError("The prompt has images, and the model takes none.")
            options |= {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
            encoded = dict(self.processor.apply_chat_template(fields["messages"], **options))
            if self.max_length is not None and encoded["input_ids"].numel() > self.max_length:
                raise ValueError(f"The prompt has more than {self.max_length:,} tokens. Raise --max_length.")
            return encoded

    def _measure(self, record: Record) -> Measure:
        fields: Mapping[str, Any] = record["conversation"]
        mode, _ = self._thinking_of({**fields, "messages": [*fields["messages"], _ANY_ANSWER]})
        return Measure(self.encode(record)["input_ids"].numel() + self._completion_length, False, mode, False)

    def _shown(self, record: Record) -> dict[str, Sample]:
        ids = self.encode(record)["input_ids"][0]
        title = f"Prompt, rewarded by {', '.join(self._columns)}: "
        return {title: Sample({"input_ids": ids, "labels": torch.full_like(ids, IGNORED)}, {})}
