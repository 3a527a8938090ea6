"""Shows, before the load, what a run will learn from its data, and what it will leave out."""

import re
from itertools import groupby
from typing import Any

from ..layers.loss import IGNORED
from ..processing.batches import Sample
from ..terminal import plain
from .collator import ConversationCollator
from .data import MOST_PROBLEMS, Conversations

SKIPPED_FILE = "skipped_records.log"
_SHOWN = 3000  # characters of a record
_MOST_KEYS = 30


def preview(collator: ConversationCollator, training: Conversations, evaluation: Conversations | None) -> str:
    first, tokenizer = training[0], getattr(collator.processor, "tokenizer", collator.processor)
    lines = [f"{first.source}, with the part that is trained on in ⟦ ⟧:", ""]
    for title, sample in collator._shown(first).items():
        lines += [title + _marked(tokenizer, sample), ""]
    for use, records in (("training", training), ("evaluation", evaluation)):
        if records and (keys := records.left_out.most_common()):
            listed = ", ".join(f"`{key:.60}` ({count:,})" for key, count in keys[:_MOST_KEYS])
            more = f", and {len(keys) - _MOST_KEYS:,} more" if len(keys) > _MOST_KEYS else ""
            lines.append(f"Left out of {use}, with the number of records: {listed}{more}.")
    if training.modes.keys() - {"max"}:
        modes = ", ".join(f"{mode} ({count:,})" for mode, count in training.modes.most_common())
        lines.append(f"Thinking, with the number of records: {modes}.")
    if evaluation:
        lines.append(f"{len(evaluation):,} records are for evaluation.")
    return plain("\n".join(lines))


def skipped_records(problems: list[str], lists_all: bool) -> list[str]:
    """Gives lines that name the bad records: all of them with `lists_all`, and otherwise the first few."""
    shown = problems if lists_all else problems[:MOST_PROBLEMS]
    more = f" {SKIPPED_FILE} in --output_dir will list them all." * (len(shown) < len(problems))
    return [*map(plain, shown), f"{len(problems):,} bad record(s) are skipped.{more}"] if problems else []


def _marked(tokenizer: Any, sample: Sample) -> str:
    """Gives a sample's text as the model will see it, with the learnt parts in ⟦ ⟧."""
    text, tokens = "", zip(*(sample.tokens[key].tolist() for key in ("input_ids", "labels")), strict=True)
    for learnt, run in groupby(tokens, lambda x: x[1] != IGNORED):
        part = tokenizer.decode([token for token, _ in run])
        text += f"⟦{part}⟧" if learnt else part
    text = re.sub(r"(<\|\w+\|>)\1+", lambda match: f"{match[1]}×{len(match[0]) // len(match[1])}", text)
    return text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]} … {text[-_SHOWN // 2 :]}"
