"""Keeps a run's work through a gradient that is not finite, and through a signal to stop."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import TrainerCallback
from transformers.utils import logging

from ..layers.ranks import local
from ..terminal import plain

_RECURRENCE = 100  # steps. Two bad gradients that are further apart are taken for accidents.
_ECHO = 2.0  # seconds, within which a rank gets the same Ctrl-C from its terminal and from its launcher
_NOTICE = b"\nStopping after this step, with a checkpoint. Ctrl-C again quits at once, without one.\n"


class StopSignals:
    """Within its `with` block, a signal to stop is only noted. An inner block gives the outer one's object."""

    def __init__(self, announces: bool = False) -> None:
        self.received = 0  # the signal's number
        self._announces, self._since = announces, 0.0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "StopSignals":
        if isinstance(outer := getattr(signal.getsignal(signal.SIGINT), "__self__", None), StopSignals):
            return outer
        numbers = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is threading.main_thread():  # no other may have handlers
            self._handlers = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: object) -> None:
        if not self.received:
            self.received, self._since = number, time.monotonic()
            with suppress(OSError):  # the terminal may be gone
                os.write(2, _NOTICE * self._announces)  # `print` may be what the signal has interrupted
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO:
            raise KeyboardInterrupt


def are_finite(tensors: Iterable[Tensor]) -> bool:
    """Says whether this rank's shards of the tensors are finite. It waits for the devices once."""
    return math.isfinite(torch.nn.utils.get_total_norm([local(tensor.detach()) for tensor in tensors]))


def largest_of_ranks(value: int, arguments: Any) -> int:
    """Gives the largest `value` over all ranks, each of which must call it. `arguments` are the trainer's."""
    if arguments.world_size == 1:
        return value
    dist.all_reduce(shared := torch.tensor(value, dtype=torch.int32, device=arguments.device), dist.ReduceOp.MAX)
    return int(shared)


class _Guard(TrainerCallback):
    """A run that must stop asks for a checkpoint, and raises once that is complete. Ranks agree on each decision."""

    def __init__(self, accelerator: Any, signals: StopSignals) -> None:
        self._accelerator, self._signals = accelerator, signals
        self._skipped = -math.inf  # the latest step
        self._recurs, self._signal = False, 0

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if (scaler := self._accelerator.scaler) is not None and scaler.get_scale() > 1:
            return  # float16 overflows while its scale is being found, and the scaler skips those steps itself
        gradients = (weight.grad for weight in model.parameters() if weight.grad is not None)
        if largest_of_ranks(not are_finite(gradients), args):
            model.zero_grad()  # optimisers pass over a weight with no gradient, and leave its state alone
            step = state.global_step + 1
            self._recurs, self._skipped = step - self._skipped <= _RECURRENCE or state.max_steps == 1, step
            _warn(state, f"Step {step} is skipped, since its gradient is not finite.")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step < state.max_steps:
            self._signal = largest_of_ranks(self._signals.received, args)
        if self._signal or self._recurs:
            control.should_save, control.should_evaluate, args.save_only_model = True, False, False
        if self._recurs:
            args.save_total_limit = None  # the earlier checkpoints may be the better ones

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._signal and not self._recurs:
            return
        self._accelerator.wait_for_everyone()  # a launcher kills the others once a rank has ended
        checkpoint = plain(Path(args.output_dir, f"checkpoint-{state.global_step}"))
        stopped = f"The run is unfinished: it stopped after step {state.global_step} of {state.max_steps}"
        if self._recurs:
            raise RuntimeError(
                f"{stopped}, as its gradients keep being NaN or infinite. Those steps were skipped, and {checkpoint} "
                "has the weights. Check the data, or start again with a lower learning rate."
            )
        _warn(state, f"{stopped}, and resumes from {checkpoint}.")
        raise KeyboardInterrupt if self._signal == signal.SIGINT else SystemExit(128 + self._signal)


class EarlyStopping(TrainerCallback):
    """Counts evaluations in the run's history, which a checkpoint has. transformers' own counter would start again."""

    def __init__(self, patience: int) -> None:
        self._patience = patience

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        name = f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
        values = [entry[name] for entry in state.log_history if name in entry and entry["step"]]
        since = len(values) - 1 - values.index((max if args.greater_is_better else min)(values)) if values else 0
        if since >= self._patience and state.global_step < state.max_steps:
            control.should_training_stop = True
            _warn(state, f"The run stops early, after {since} evaluation(s) with no better {name}. The best is kept.")

    on_train_begin = on_evaluate  # the run may have stopped already


def _warn(state: Any, text: str) -> None:
    if state.is_world_process_zero:
        logging.get_logger("transformers").warning(text)


@contextmanager
def guarded(trainer: Any) -> Iterator[None]:
    arguments = trainer.args
    saving = arguments.save_only_model, arguments.save_total_limit
    with StopSignals(announces=trainer.is_world_process_zero()) as signals:
        trainer.add_callback(guard := _Guard(trainer.accelerator, signals))
        try:
            yield
        finally:
            trainer.remove_callback(guard)
            arguments.save_only_model, arguments.save_total_limit = saving
