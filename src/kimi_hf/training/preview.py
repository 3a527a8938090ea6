"""Shows, before the load, what a run will learn from its data, and what it will leave out."""

import re
from itertools import groupby
from typing import Any

from ..layers.loss import IGNORED
from ..terminal import plain
from .collator import ConversationCollator
from .data import Conversations

_SHOWN = 3000  # characters of a record
_MOST_KEYS = 30


def preview(collator: ConversationCollator, training: Conversations, evaluation: Conversations | None) -> str:
    first = training[0]
    lines = [f"{first.source}, with the part that is trained on in ⟦ ⟧:", "", _marked(collator, first), ""]
    for use, records in (("training", training), ("evaluation", evaluation)):
        if records and (keys := records.left_out.most_common()):
            listed = ", ".join(f"`{key:.60}` ({count:,})" for key, count in keys[:_MOST_KEYS])
            more = f", and {len(keys) - _MOST_KEYS:,} more" if len(keys) > _MOST_KEYS else ""
            lines.append(f"Left out of {use}, with the number of records: {listed}{more}.")
    if training.modes.keys() - {"max"}:
        modes = ", ".join(f"{mode} ({count:,})" for mode, count in training.modes.most_common())
        lines.append(f"Thinking, with the number of records: {modes}.")
    return plain("\n".join(lines))


def _marked(collator: ConversationCollator, record: Any) -> str:
    """As the model will see it."""
    batch, tokenizer, text = collator([record]), getattr(collator.processor, "tokenizer", collator.processor), ""
    for learnt, run in groupby(
        zip(*(batch[key][0].tolist() for key in ("input_ids", "labels")), strict=True), lambda x: x[1] != IGNORED
    ):
        part = tokenizer.decode([token for token, _ in run])
        text += f"⟦{part}⟧" if learnt else part
    text = re.sub(r"(<\|\w+\|>)\1+", lambda match: f"{match[1]}×{len(match[0]) // len(match[1])}", text)
    return text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]} … {text[-_SHOWN // 2 :]}"
