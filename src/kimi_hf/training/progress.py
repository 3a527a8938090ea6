"""How a run is going: its tokens a second, and the plot of its loss."""

import importlib.util
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainerCallback

PLOT_FILE = "training_loss.png"


class Throughput(TrainerCallback):
    """Times the steps with the reading of their data, and without evaluation or saving."""

    def __init__(self, device: torch.device, copies: int) -> None:
        """`copies` is the number of ranks that are given the same batch."""
        self._device, self._copies = device, copies
        self._tokens = torch.zeros((), dtype=torch.int64, device=device)
        self._seconds, self._clock = 0.0, time.perf_counter()
        self._logged = 0, 0.0  # the tokens of all ranks, and the seconds, at the last log

    def count(self, batch: Mapping[str, Any]) -> None:
        """Counts a batch's tokens without its padding, and never waits for a device."""
        if batch.get("attention_mask") is not None:
            self._tokens += batch["attention_mask"].count_nonzero().to(self._device)
        elif "input_ids" in batch:
            self._tokens += batch["input_ids"].numel()
        elif "prompt_mask" in batch:  # with generated completions
            self._tokens += sum(batch[x].count_nonzero().to(self._device) for x in ("prompt_mask", "completion_mask"))

    def summary(self, whole_run: bool) -> dict[str, float]:
        """Gives the tokens a second since the last summary, or over the `whole_run`. Each process must call it."""
        total = self._tokens.clone()
        if dist.is_initialized():
            dist.all_reduce(total)
        tokens, seconds = (0, 0.0) if whole_run else self._logged
        self._logged = int(total) // self._copies, self._seconds
        tokens, seconds = self._logged[0] - tokens, self._seconds - seconds
        return {"tokens_per_second": round(tokens / seconds, 1)} if tokens and seconds else {}

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._seconds += time.perf_counter() - self._clock
        self._restart()

    def _restart(self, *_: Any, **__: Any) -> None:
        self._clock = time.perf_counter()

    on_train_begin = on_evaluate = on_save = _restart


def plot_loss(history: Sequence[Mapping[str, Any]], folder: Path) -> str:
    """Draws Trainer's `log_history`, and returns a line for the user. A failure here must not fail a finished run."""
    if importlib.util.find_spec("matplotlib") is None:
        return "The loss is not plotted, since that needs matplotlib: pip install 'kimi-hf[train]'"
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    def points(key: str) -> dict[int, float]:
        return {entry["step"]: entry[key] for entry in history if key in entry}

    # A run that ends before its first log has only its mean.
    curves = {"training": points("loss") or points("train_loss"), "evaluation": points("eval_loss")}
    if not any(curves.values()):
        return "The loss is not plotted, since none was logged."
    axes = (figure := Figure(figsize=(8, 4.5))).subplots()
    for name, curve in curves.items():
        if curve:
            axes.plot(list(curve), list(curve.values()), marker=".", label=name)
    axes.set(xlabel="step", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    axes.legend()
    try:
        figure.savefig(folder / PLOT_FILE)
    except OSError as error:
        return f"The loss is not plotted: {error}"
    return f"The loss is plotted in {folder / PLOT_FILE}."
