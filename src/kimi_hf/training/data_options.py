"""The options that choose a run's records: which files, how they are read, and how they are mixed and split."""

# ruff: noqa: RUF009 - `option` returns a field
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .collator import ConversationCollator
from .data import Conversations, Reading, open_conversations

_MOST_WEIGHT = 1000


def option(default: Any, text: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": text, **metadata})


@dataclass(kw_only=True)
class DataOptions:
    train_weights: list[float] | None = option(None, "for each --train_file, how often an epoch has its records")
    eval_file: str | None = option(None, "evaluated after each epoch, unless --eval_strategy says otherwise")
    eval_share: float | None = option(None, "of each --train_file, kept out of training and evaluated, such as 0.05")
    max_records: int | None = option(None, "read only the first so many of each file, folder or data set")
    skip_bad_records: bool = option(False, "list them, and train on the others")
    rename_columns: list[str] | None = option(None, "such as: q=question a=answer", action="extend")
    ignore_columns: list[str] | None = option(
        None, "keys of records or messages that training is to leave out", action="extend"
    )
    image_root: str | None = option(None, "the folder that images must lie in. Default: that of the data")
    in_patch_limit: int | None = option(None, "scale larger images down to this many patches, 4 to a token")
    thinking: bool | None = option(None, "default: on for each record that has reasoning", nargs="?", const=True)
    last_turn_only: bool = option(False, "learn only what the assistant writes after the user's last message")

    def _check_data_options(self, files: Sequence[str]) -> None:
        self.ignore_columns = sorted({name.lower() for name in _listed(self.ignore_columns)})
        pairs = [[name.strip() for name in word.split("=")] for word in _listed(self.rename_columns)]
        if not all(len(pair) == 2 and all(pair) for pair in pairs):
            raise ValueError("--rename_columns takes a column's name and its new one, as in q=question a=answer")
        self._new_names = {old.lower(): new for old, new in pairs}
        self.rename_columns = [f"{old}={new}" for old, new in sorted(self._new_names.items())] or None
        for name in ("max_records", "in_patch_limit"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"--{name} must be positive")
        if self.train_weights is not None and len(self.train_weights) != len(files):
            raise ValueError(f"--train_weights needs a number for each of the {len(files)} name(s) in --train_file")
        if not all(0 < weight <= _MOST_WEIGHT for weight in self.train_weights or ()):
            raise ValueError(f"--train_weights must be above 0, and at most {_MOST_WEIGHT:,}")
        if len({*files}) < len(files):
            raise ValueError("--train_file names a file twice. To repeat its records, give --train_weights")
        if self.eval_share is not None and not 0 < self.eval_share < 1:
            raise ValueError("--eval_share must lie between 0 and 1, as 0.05 does")
        if self.eval_share and self.eval_file:
            raise ValueError("Give --eval_file or --eval_share, and not both")

    @property
    def chat_options(self) -> dict[str, Any]:
        options = {"thinking": self.thinking, "in_patch_limit": self.in_patch_limit}
        return {name: value for name, value in options.items() if value is not None}

    def _read_files(
        self,
        files: Sequence[str],
        collator: ConversationCollator,
        seed: int,
        may_cut: bool,
        lenient: bool,
        were_bad: Sequence[int],
    ) -> dict[str, Conversations]:
        """Returns `train_dataset` and any `eval_dataset`, checked. A record that is held out is never trained on."""
        reading = Reading(
            self.ignore_columns or (),
            lenient,
            self._new_names,
            self.last_turn_only,
            self.skip_bad_records,
            getattr(collator, "_read_example", None),
        )

        def read(name: str, split: str, bad: Collection[int] = ()) -> Conversations:
            records = open_conversations(name, self.image_root, split, collator.processor, reading)
            (records := records.selected(slice(self.max_records))).check(name, collator, may_cut, bad)
            return records

        training: list[Conversations] = []
        held_out, rng = [], np.random.RandomState(seed)  # whose numbers stay the same in every numpy
        for name, weight in zip(files, self.train_weights or [1.0] * len(files), strict=True):
            start = sum(part.all_rows for part in training)
            order = rng.permutation(len(records := read(name, "train", {row - start for row in were_bad})))
            held, kept = np.split(order, [math.ceil(round(len(order) * (self.eval_share or 0), 6))])
            if not len(kept):
                raise ValueError(f"--eval_share leaves none of the {len(order):,} record(s) of {name} to train on")
            training.append(records.selected(np.sort(np.resize(kept, max(1, round(weight * len(kept)))))))
            held_out.append(records.selected(np.sort(held)))
        data = {"train_dataset": Conversations.joined(training)}
        if self.eval_file:
            data["eval_dataset"] = read(self.eval_file, "validation")
        elif self.eval_share:
            data["eval_dataset"] = share = Conversations.joined(held_out)
            share.left_out.clear()  # these are listed with the training data
            share.skipped.clear()
        return data


def _listed(words: Sequence[str] | None) -> list[str]:
    return [name.strip() for word in words or () for name in word.split(",")]
