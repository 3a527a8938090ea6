"""What Trainer, and TRL's trainers, lack for a model of this size."""

import json
import math
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from accelerate.state import GradientState
from accelerate.utils import send_to_device
from transformers import PreTrainedModel

from ..checkpoint.adapter_base import BASE_RECORD, check_base
from ..checkpoint.files import Source
from ..checkpoint.json_files import read_json_object, write_json_object
from ..checkpoint.remote_code import is_our_code
from ..upstream.methods import Stock, Training
from ..upstream.patches import override_methods, patch_during
from .evaluation import Evaluation, is_read_in_order
from .expert_load import ExpertLoad
from .rank_state import load_rank_optimizer, load_rank_weights, save_rank_state, trained_weights

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer

    from .progress import Throughput
else:
    _Trainer = object  # importing Trainer takes seconds

# A checkpoint's random state names numpy 1's module or numpy 2's, and Trainer allows only the one that is installed.
_NUMPYS_ARRAYS: list[Any] = [
    (np.empty(0).__reduce__()[0], f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")
]


class TrainerMixin(_Trainer):
    """Goes before a trainer class: `class Tuner(TrainerMixin, Trainer)`.

    - Training logs gain `tokens_per_second`, `expert_load_max` and `experts_idle`.
    - An adapter is saved with its processor's settings, and without this package's code.
    - A step whose gradient is not finite is skipped, and the run stops if that recurs. Such weights are never saved.
    - Ctrl-C, SIGTERM and SIGHUP end the run after the next step, with a checkpoint.
    - `resume_from_checkpoint=True` passes over a checkpoint whose writing was cut short.
    - Adapters resume through host memory. Trainer would put them all on the first device.
    - A model loaded with `distributed_config` can resume, which Trainer refuses.
    - Without `compute_metrics`, an evaluation is the mean over all labelled tokens, or else records, in any layout.
    - Under `tp_size`, a short last batch counts in the metrics as it does in one process.
    - TRL's trainers run under a device map whose head is not on the first device.
    """

    _weighs_batches = True  # in an evaluation

    def __init__(self, model: PreTrainedModel | None = None, *others: Any, **kwargs: Any) -> None:
        args = next((given for given in (kwargs.get("args"), *others) if hasattr(given, "save_only_model")), None)
        if args is None:
            raise ValueError("Pass the trainer its `args`")
        self._sharded = getattr(model, "is_distributed_loading_by_transformers", False)
        self._expert_load: ExpertLoad | None = None
        self._throughput: Throughput | None = None
        self._evaluation: Evaluation | None = None
        wanted = args.save_only_model
        args.save_only_model = wanted or self._sharded
        try:
            super().__init__(model, *others, **kwargs)
        finally:
            args.save_only_model = wanted
        if self.is_model_parallel:  # TRL replaces `forward`, and with it the hook by which accelerate does this
            device = args.device
            self.model.register_forward_hook(lambda _, __, output: send_to_device(output, device))
        if (copies := self.get_tp_size()) > 1:
            self.gather_function = partial(_gather_copies, self.accelerator.gather_for_metrics, copies)
            override_methods(self.accelerator, {"gather_for_metrics": self.gather_function})

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        from .progress import Throughput  # these import Trainer's callbacks, and that takes seconds
        from .safeguards import guarded

        if resume_from_checkpoint is True and not (resume_from_checkpoint := self.last_checkpoint()):
            raise ValueError(f"{self.args.output_dir} has no complete checkpoint to resume from")
        self._expert_load = ExpertLoad(self.model, training_only=True)
        self._throughput = Throughput(self.args.device, self.get_tp_size())
        self.add_callback(self._throughput)
        try:
            with guarded(self), torch.serialization.safe_globals(_NUMPYS_ARRAYS):
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            getattr(self.model, "_restore_reply_end", lambda: None)()
            self._expert_load.remove()
            self.remove_callback(self._throughput)
            self._expert_load = self._throughput = None

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._throughput is not None and model.training:
            self._throughput.count(inputs)
        return super().compute_loss(model, inputs, *args, **kwargs)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        others = description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not (self._weighs_batches and prediction_loss_only and is_read_in_order(dataloader)):
            return super().evaluation_loop(dataloader, *others)
        evaluation = Evaluation(self.accelerator, dataloader, self.args.eval_batch_size, self.get_tp_size())
        with (
            evaluation.apart(),
            patch_during(self, "_evaluation", evaluation),
            patch_during(self.args, "average_tokens_across_devices", True),  # or the loss grows with `tp_size`
        ):
            output = super().evaluation_loop(evaluation.loader, *others)
        output.metrics.update({f"{metric_key_prefix}_{name}": x for name, x in evaluation.means().items()})
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._evaluation is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        weight = self._evaluation.next_weight(inputs)
        output = super().prediction_step(model, inputs, *args, **kwargs)
        loss = {} if output[0] is None else {"loss": float(output[0].mean())}
        for name, value in (self._take_figures() | loss).items():
            if math.isfinite(value) or not self.args.logging_nan_inf_filter:
                self._evaluation.add(name.removeprefix("eval_"), value, weight)
        return output

    def _take_figures(self) -> dict[str, float]:
        """Gives what a trainer of TRL's has noted since its last log. It hands that over only by logging."""
        from transformers import Trainer

        figures: dict[str, float] = {}
        with patch_during(Trainer, "log", lambda _, logs, *__, **___: figures.update(logs)):
            super().log({})
        return figures

    def last_checkpoint(self) -> str | None:
        """Gives the latest complete checkpoint in `output_dir`."""
        return last_checkpoint_in(Path(self.args.output_dir))

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """A checkpoint starts with this too, so a bad one is neither written nor pushes a good one out."""
        from .safeguards import are_finite, largest_of_ranks

        ruined = not are_finite(trained_weights(self.model).values())
        if largest_of_ranks(ruined, self.args) if self._sharded or self.is_fsdp_enabled else ruined:
            raise RuntimeError(
                f"The weights are NaN or infinite after step {self.state.global_step}, so they are not saved. The "
                "earlier checkpoints are kept."
            )
        with self._leaving_out_code():
            super().save_model(*args, **kwargs)

    @contextmanager
    def _leaving_out_code(self) -> Iterator[None]:
        """An adapter runs on its base model's code. Trainer saves the processor, and may then upload the folder."""
        processor: Any = getattr(self, "processing_class", None)
        if processor is not None and getattr(self.model, "peft_config", None):
            self.processing_class: Any = SimpleNamespace(save_pretrained=partial(_save_without_code, processor))
        try:
            yield
        finally:
            self.processing_class = processor

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._expert_load is not None and "loss" in logs:
            logs.update(self._expert_load.summary())
        if self._throughput is not None and logs.keys() & {"loss", "train_loss"}:
            logs.update(self._throughput.summary(whole_run="train_loss" in logs))
        super().log(logs, *args, **kwargs)

    @Training.run_epoch
    def _stop_at_last_step(self, stock: Stock, *args: Any, **kwargs: Any) -> None:
        # Resumed at its last step, Trainer would take one more.
        if self.state.global_step < self.state.max_steps and not self.control.should_training_stop:
            stock(*args, **kwargs)

    @Training.load_checkpoint
    def _resume_weights(self, stock: Stock, resume_from_checkpoint: str, model: PreTrainedModel | None = None) -> None:
        if not self._load_weights(resume_from_checkpoint):
            stock(resume_from_checkpoint, model)

    @Training.load_best
    def _restore_best_weights(self, stock: Stock) -> None:
        if not self._load_weights(self.state.best_model_checkpoint):
            stock()

    def _load_weights(self, folder: str) -> bool:
        """Returns false where Trainer's own way serves."""
        _check_adapter_settings(folder, getattr(self.model, "peft_config", {}).get("default"))
        if (base := getattr(self.model, "_base_record", None)) is not None and Path(folder, BASE_RECORD).is_file():
            check_base(base, self.model.name_or_path, Source(folder).find)
        if self._sharded:
            load_rank_weights(folder, self.model)
            return True
        wrapped = self.is_fsdp_enabled or self.is_deepspeed_enabled
        # TRL's frozen copy of the adapter that a run began from is made anew, unless the checkpoint has it.
        saved = [
            name for name in getattr(self.model, "peft_config", ()) if name != "ref" or Path(folder, name).is_dir()
        ]
        if wrapped or saved != ["default"]:
            return False
        if not Path(folder, "adapter_config.json").is_file():  # or PEFT would take the path for a name on the Hub
            raise ValueError(f"{folder} has no adapter to resume from")
        self.model.load_adapter(folder, "default", is_trainable=True, torch_device="cpu", strict_adapter_check="error")
        return True

    @Training.save_optimizer
    def _save_by_rank(self, stock: Stock, output_dir: str) -> None:
        if self._sharded:
            save_rank_state(output_dir, self.model, self.optimizer, self.lr_scheduler)
        else:
            stock(output_dir)

    @Training.load_optimizer
    def _load_by_rank(self, stock: Stock, checkpoint: str | None) -> None:
        if self._sharded and checkpoint is not None:
            decayed = self.get_decay_parameter_names(self.model)
            load_rank_optimizer(checkpoint, self.model, self.optimizer, self.lr_scheduler, decayed)
        else:
            stock(checkpoint)

    @Training.save_random_state
    def _wait_for_all_ranks(self, stock: Stock, output_dir: str) -> None:
        stock(output_dir)
        self.accelerator.wait_for_everyone()  # the next file marks the checkpoint as complete


def _gather_copies(stock: Stock, copies: int, *args: Any, **kwargs: Any) -> Any:
    """Keeps every rank's copy of a short last batch. accelerate keeps one, but all the copies of other batches."""
    if (state := GradientState()).remainder <= 0:
        return stock(*args, **kwargs)
    with patch_during(state.active_dataloader, "remainder", state.remainder * copies):
        return stock(*args, **kwargs)


def _save_without_code(processor: Any, folder: str) -> None:
    """A scratch folder keeps this from touching any code that is in `folder` already."""
    with tempfile.TemporaryDirectory(prefix=".processor.", dir=folder) as scratch:
        processor.save_pretrained(scratch)
        files = {path for path in Path(scratch).rglob("*") if path.is_file()}
        code = set(filter(is_our_code, files))
        for file in files - code:
            if code and file.name.endswith("_config.json"):
                settings = read_json_object(file)
                for section in (settings, *(x for x in settings.values() if isinstance(x, dict))):
                    section.pop("auto_map", None)
                write_json_object(file, settings)
            (target := Path(folder, file.relative_to(scratch))).parent.mkdir(exist_ok=True)
            file.replace(target)


def _check_adapter_settings(folder: str, config: Any) -> None:
    """Refuses other settings for an adapter, under which its tensors would mean something else."""
    if config is not None and (file := Path(folder, "adapter_config.json")).is_file():
        saved = read_json_object(file)
        for key in ("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern"):
            if (now := getattr(config, key, None) or None) != (saved.get(key) or None):
                raise ValueError(f"{folder} was trained with `{key}` {saved.get(key)}, and cannot resume with {now}")


def last_checkpoint_in(folder: Path) -> str | None:
    folders = folder.glob("checkpoint-*")
    steps = {int(match[1]): path for path in folders if (match := re.fullmatch(r"checkpoint-(\d+)", path.name))}
    return next((str(steps[step]) for step in sorted(steps, reverse=True) if is_complete(steps[step])), None)


def is_complete(folder: Path) -> bool:
    """Trainer writes its state last."""
    try:
        return bool(json.loads((folder / "trainer_state.json").read_bytes()))
    except (OSError, ValueError):
        return False
