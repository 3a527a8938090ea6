"""One rank of sixteen at the release's full size, training through `kimi-hf finetune --devices 16`'s own code."""

import json
import math
import random
import string
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AutoProcessor, TrainerCallback

from kimi_hf.cli import finetune_trainer
from kimi_hf.layers.ranks import local
from kimi_hf.parallel.hardware import profile_for
from kimi_hf.training import setup as training_setup
from kimi_hf.training import step_plan
from kimi_hf.training.step_plan import StepPlanner

from .measuring import Ceilings, Row, backend, release_memory
from .rank import Sizes
from .rank_model import (
    as_one_rank,
    fill_rank,
    load_rank,
    outline,
    processor_for,
    release_config,
    sparse_checkpoint,
    with_all_memory,
)
from .replies import now
from .routing import Texts
from .training import check_gradients

_TARGET, _HOST_MEMORY = 5000, 2 << 40  # tokens a second, and bytes
# The steps are planned as for a hundred times the data. The last is not full, and is not reached.
_TOKENS, _AS_IF_LARGE = 330_000, ("--num_train_epochs=100", "--train_sampling_strategy=sequential")
_AROUND = 30  # tokens of a record that are not its words
_CHECKED_LAYERS = 4


@dataclass(frozen=True)
class Case:
    name: str
    length: int  # tokens of a conversation
    options: tuple[str, ...] = ()
    picture: int = 0  # pixels of its side
    timed: int = 1  # steps, after the first
    is_checked: bool = False


CASES = (
    Case("records of 500 tokens", 500, timed=2, is_checked=True),
    Case("records of 50", 50),
    Case("records of 30,000", 30_000, ("--max_length=32768",)),
    Case("records of 500, half in a picture", 500, picture=448),
    Case("pairs of 500, by DPO", 500, ("--method=dpo",)),
    Case("records of 500, all experts adapted", 500, ("--lora_experts=all",)),
)


def _write_records(file: Path, case: Case, tokens: int) -> None:
    """Writes a case's records. Each word is a token, and lengths vary by a fifth."""
    draw, words = random.Random(0), [f" {a}{b}" for a in string.ascii_lowercase[:8] for b in string.ascii_lowercase]
    Image.effect_noise((case.picture or 1,) * 2, 64).convert("RGB").save(picture := file.with_suffix(".jpg"))

    def text(share: float) -> str:
        count = share * (case.length - _AROUND - (case.picture // 28) ** 2) * draw.uniform(0.9, 1.1)
        return "".join(draw.choices(words, k=max(1, int(count))))

    def record() -> dict:
        if "--method=dpo" in case.options:
            return {"prompt": text(0.25), "chosen": text(0.75), "rejected": text(0.75)}
        return {"prompt": text(0.25), "completion": text(0.75)} | ({"images": [picture.name]} if case.picture else {})

    file.write_text("".join(f"{json.dumps(record())}\n" for _ in range(tokens // case.length)))


class _Clock(TrainerCallback):
    """Ends the run before it would save."""

    def __init__(self, steps: int) -> None:
        self._steps, self.times = steps, [now()]

    def on_step_end(self, args, state, control, **_) -> None:
        self.times.append(now())
        control.should_training_stop, control.should_save = len(self.times) > self._steps, False


class _Bench:
    """The cases share a load, as long as they have one layout. The first step of each sets the room right."""

    def __init__(self, empty, folder: str, sizes: Sizes, tokens: int, options: Sequence[str]) -> None:
        self.folder, self.ranks, self.tokens, self.options = folder, sizes.ranks, tokens, options
        self.texts = Texts(empty.config.get_text_config().hidden_size, sizes.texts, sizes.text_length)
        self.texts.embed, self.model, self._class = self._embed, None, type(empty)
        self._from_pretrained = self._class.from_pretrained

    def _embed(self, ids: Tensor) -> Tensor:
        """Embeds a batch so that it is routed as running text, from a place that its ids choose."""
        places = ids.sum() + torch.arange(ids.numel(), device=ids.device).view(ids.shape)
        return self.texts.table[places % (self.texts.count * self.texts.length)]

    def _load(self, folder: str, **options):
        if self.model is None or self._layout != options["distributed_config"].to_dict():
            self.model, self._layout = None, options["distributed_config"].to_dict()
            release_memory()
            self.model = load_rank(folder, False, self._from_pretrained, **options)
            fill_rank(self.model)
            self.texts.plant(self.model)
        return self.model

    def row(self, case: Case) -> Row:
        """Times one case through the command, whose process is the first rank too."""
        rows = []
        with (
            tempfile.TemporaryDirectory() as scratch,
            redirect_stdout(sys.stderr),
            patch.object(self._class, "from_pretrained", self._load),
            patch.object(StepPlanner, "_seconds", autospec=True, side_effect=StepPlanner._seconds) as self._estimates,
            patch.multiple(
                finetune_trainer,
                check_device_count=lambda _: None,
                run_on_ranks=lambda _, function, *arguments: function(*arguments),
                train=lambda trainer, run: rows.append(self._timed(case, trainer, run.setup.steps.summary)),
            ),
        ):
            _write_records(data := Path(scratch, "data.jsonl"), case, self.tokens)
            argv = [f"--model={self.folder}", f"--train_file={data}", f"--output_dir={scratch}/out", *_AS_IF_LARGE]
            finetune_trainer.start([*argv, f"--devices={self.ranks}", *case.options, *self.options], "")
        return rows[0]

    def _timed(self, case: Case, trainer, summary: str) -> Row:
        batches, compute_loss = [], trainer.compute_loss

        def noting(model, inputs, **options):
            batches.append(dict(inputs))
            return compute_loss(model, inputs, **options)

        trainer.add_callback(clock := _Clock(1 + case.timed))
        backend().reset_peak_memory_stats()
        try:
            with patch.object(trainer, "compute_loss", noting), torch.enable_grad():
                trainer.train()
            tokens = sum(int(x.get("attention_mask", x["input_ids"] >= 0).sum()) for x in batches[1:])
            row = Row(f"Training on {case.name}", 1e3 * (clock.times[-1] - clock.times[1]) / tokens)
            row.details = {"tokens a second": 1e6 / row.value, "tokens in a step": tokens / case.timed}
            row.details |= {"the first step": clock.times[1] - clock.times[0], "plan": summary}
            row.details["peak GB"] = backend().max_memory_allocated() / 1e9
            self._add_estimates(row, tokens / case.timed)
            if case.is_checked:
                row.limit, row.target = 1e6 / _TARGET, f"{_TARGET:,} tokens a second"
                self._check(row, batches[-1], 3 * case.length)
            return row
        finally:
            trainer.model.unload().eval()

    def _add_estimates(self, row: Row, tokens: float) -> None:
        """Adds the estimates to a row: as the command has made them, and without what the other ranks would cost."""
        planner, host, _ = self._estimates.call_args.args
        whole = profile_for(self.ranks)
        alone = replace(whole, peer_bandwidth=math.inf, collective=0, host_bandwidth=self.ranks * whole.host_bandwidth)
        row.details["estimate with the other ranks"] = 1e6 * planner._seconds(host, tokens) / tokens
        with patch.object(step_plan, "profile_for", lambda _: alone):
            row.peer, row.peer_value = "plan's estimate, alone", 1e6 * planner._seconds(host, tokens) / tokens

    def _check(self, row: Row, batch: dict, tokens: int) -> None:
        """Checks gradients in the first layers, which have every kind of module. All would take minutes in torch."""
        decoder = self.model.get_decoder()
        inputs = {key: x[:, :tokens] if isinstance(x, Tensor) else x for key, x in batch.items()}
        inputs["labels"] = inputs["input_ids"]  # only this rank's share of the tokens has gradients here
        for name, weight in self.model.named_parameters():
            if "lora_B" in name:
                local(weight).detach().normal_(std=1e-3)
        with with_all_memory(), patch.object(decoder, "layers", nn.ModuleList(decoder.layers[:_CHECKED_LAYERS])):
            adapters = [weight for weight in decoder.layers.parameters() if weight.requires_grad]
            check_gradients(row, self.model, adapters, lambda: self.model(**inputs).loss)


def measure(
    _: Ceilings,
    config=None,
    sizes: Sizes | None = None,
    cases: Sequence[Case] = CASES,
    tokens: int = _TOKENS,
    options: Sequence[str] = (),
) -> Iterator[Row]:
    """Yields a row for each case, with the milliseconds for 1,000 tokens."""
    config, sizes = config or release_config(), sizes or Sizes()
    with (
        as_one_rank(sizes.ranks),
        sparse_checkpoint(empty := outline(config), original=False) as folder,
        patch.object(training_setup, "available_on_host", lambda: _HOST_MEMORY),
        patch.object(training_setup, "free_memory", cache(training_setup.free_memory)),  # as before any load
        patch.object(AutoProcessor, "from_pretrained", return_value=processor_for(config)),
    ):
        yield from map(_Bench(empty, folder, sizes, tokens, options).row, cases)
