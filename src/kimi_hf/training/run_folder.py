"""A run's folder: who may write there, the record of the run's settings, and the checkpoint that it resumes from."""

import hashlib
import math
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from transformers.utils import ADAPTER_CONFIG_NAME

from ..checkpoint.adapter_base import check_base, describe_base
from ..checkpoint.files import Checkpoint, Source
from ..checkpoint.json_files import read_json_object, write_json_object
from ..checkpoint.staged_folder import flush
from .setup import FinetuningSetup
from .tables import RUN_RECORD, fingerprint
from .trainer import is_complete, last_checkpoint_in

Settings = dict[str, str]

_VERSION = 3  # of the record. Version 2 does not name itself, and version 1 has no record.
_STATE, _LOCK = "trainer_state.json", ".kimi-hf-run.lock"
# A checkpoint means something else under other values of these, or would override them unseen.
_SAME_THROUGHOUT = (
    *("full", "expand_experts", "lora_rank", "lora_alpha", "lora_vision", "lora_experts", "thinking", "in_patch_limit"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "seed", "data_seed", "max_length", "packing"),
    *("learning_rate", "lr_scheduler_type", "weight_decay", "optim", "optim_args", "adam_beta1", "adam_beta2"),
    *("adam_epsilon", "ignore_columns", "train_sampling_strategy", "dataloader_drop_last"),
    *("beta", "loss_type", "num_generations", "generation_batch_size", "steps_per_generation", "num_iterations"),
    *("reward_funcs", "reward_weights", "loss_weights", "desirable_weight", "undesirable_weight"),
)
# So it is with these, which earlier releases did not have. Their runs had the values here.
_SAME_AND_NEWER = {
    **dict.fromkeys(("adapter", "lora_targets", "train_weights", "eval_share", "max_records"), "None"),
    **dict.fromkeys(("rename_columns", "max_batch_tokens"), "None"),
    **dict.fromkeys(("use_rslora", "last_turn_only"), "False"),
    "method": "sft",
}
# What saving a model, an adapter or a processor would replace, or be mistaken for.
_SAVED_FILES = ("*.safetensors", "*.bin", "*.pt", "*.model", "*.jinja", "*config.json", "tokenizer.json", "README.md")
_SAMPLED_EXPERTS = 256  # tensors


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps other runs out of it. If nothing is written there, it is removed again."""
    made = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder / _LOCK).acquire(blocking=False)
        except Timeout:
            raise OSError(f"Another run is writing to {folder}. Name another --output_dir") from None
        except OSError as error:
            raise OSError(f"--output_dir {folder} cannot be written to: {error.strerror}") from None
        with lock:
            try:
                yield
            finally:
                with suppress(OSError):  # Windows removes it itself
                    (folder / _LOCK).unlink()
    finally:
        for path in made:
            with suppress(OSError):  # unless it is empty
                path.rmdir()


def output_folder(setup: FinetuningSetup, arguments: Any) -> Path:
    folder, model = Path(arguments.output_dir).expanduser(), Path(setup.model).resolve()
    if folder.resolve() == (model.parent if model.name.startswith("checkpoint-") else model):
        raise ValueError(f"--output_dir {folder} holds the model, which the run would replace. Name another")
    adapter = Path(setup.adapter or model).resolve()
    if folder.resolve() == (adapter.parent if adapter.name.startswith("checkpoint-") else adapter):
        raise ValueError(f"--output_dir {folder} holds the --adapter, which the run would replace. Name another")
    if any(folder.resolve() == Path(file).resolve() for file in setup.train_files):
        raise ValueError(f"--output_dir {folder} is the data's folder. Name another")
    return folder


def find_checkpoint(folder: Path, arguments: Any) -> Path | None:
    """Returns the checkpoint that the run goes on from, or None if it starts anew."""
    own = last_checkpoint_in(folder)
    if (named := arguments.resume_from_checkpoint or own) is None:
        return None
    checkpoint = Path(str(named)).expanduser()
    if not is_complete(checkpoint):
        raise ValueError(f"{checkpoint} is no complete checkpoint. Without --resume_from_checkpoint, the last is found")
    if _optimizer_file(checkpoint) is None:
        raise ValueError(
            f"{checkpoint} has weights, but no optimiser's state to resume with. To train them further, give them to a "
            "new run as its --adapter, or its --model"
        )
    # A run that began from another folder's checkpoint has since made its own.
    if own and checkpoint.resolve().parent != folder.resolve() and step_of(Path(own)) > step_of(checkpoint):
        return Path(own)
    return checkpoint


def adopt_settings(setup: FinetuningSetup, checkpoint: Path | None, given: Collection[str]) -> None:
    """Has a run of an earlier format go on as it began: thinking by default, and reading the data in its own way."""
    if checkpoint is None:
        return
    setup.resumed = saved = _record_of(checkpoint)
    setup.lenient = saved.get("lenient", str(bool(saved))) == "True"
    if "thinking" not in given and saved.get("thinking", "True") == "True":
        setup.thinking = True


def saved_layout(checkpoint: Path | None) -> dict[str, int] | None:
    """Returns the sizes of a run on several ranks, with which alone it can resume."""
    return None if checkpoint is None else _optimizer_state(checkpoint).get("layout")


def check_resuming(
    setup: FinetuningSetup, arguments: Any, folder: Path, checkpoint: Path | None, trial: Any
) -> Settings:
    """Raises if the run would replace anything but its own earlier work. Returns its record.

    `trial` is an optimiser like the run's, or None.
    """
    given = vars(arguments) | vars(setup) | {"lora_alpha": setup.lora_alpha or 2 * setup.lora_rank}
    # TRL works these out, and the process that starts the ranks has not run that.
    given |= {name: None for name in ("generation_batch_size", "steps_per_generation") if name not in setup.given}
    given["adapter"] = setup._adapter_digest()  # it may move, as the model may
    record = {name: _as_text(given[name]) for name in (*_SAME_THROUGHOUT, *_SAME_AND_NEWER) if name in given}
    data = " ".join(map(fingerprint, setup.train_files))
    record |= {"model": _fingerprint_of_weights(setup.stored), "train_file": data}
    record |= {"nproc-per-node": str(setup.ranks)}

    if (own := last_checkpoint_in(folder)) is None:
        _refuse_other_work(folder)
    for place in (Path(x) for x in (own, checkpoint) if x):
        saved = _record_of(place)
        began = _SAME_AND_NEWER | saved
        changed = [f"--{name}" for name, value in began.items() if not _is_same(value, record.get(name, value))]
        if "model" not in saved and not changed:
            changed = _changes_without_record(setup, place, trial)
        if changed:
            raise ValueError(
                f"{place.parent} holds a run with another {', '.join(changed)}. To start anew, name another "
                "--output_dir, and no checkpoint"
            )
        if not saved and any(_steps_left(x, arguments) <= 0 for x in (place, folder) if is_complete(x)):
            raise ValueError(f"{folder} holds a finished run, with no record of its data. Name another --output_dir")
    for place in (x for x in (checkpoint, folder) if x and is_complete(x) and _steps_left(x, arguments) < 0):
        raise ValueError(f"{place} is past the end of this run. Raise --max_steps or --num_train_epochs")
    _check_layout(setup, checkpoint)
    return record | {"version": str(_VERSION), "lenient": str(setup.lenient)}


def write_record(folder: Path, record: Settings) -> None:
    """Writes the run's record. A full disk leaves the former record as it is."""
    partial = folder / f".{RUN_RECORD}.partial"
    try:
        write_json_object(partial, record)
        flush(partial)
        partial.replace(folder / RUN_RECORD)
    finally:
        partial.unlink(missing_ok=True)


def _record_of(checkpoint: Path) -> Settings:
    """Reads a checkpoint's record. Version 2 has it only in the run's folder, where a full disk may leave it empty."""
    files = (folder / RUN_RECORD for folder in (checkpoint, checkpoint.absolute().parent))
    record = next((read_json_object(file) for file in files if file.is_file() and file.stat().st_size), {})
    if int(record.get("version", 0)) > _VERSION:
        raise ValueError(f"{checkpoint} was written by a later release of kimi-hf")
    return record


def _as_text(value: Any) -> str:
    return str(getattr(value, "value", value))


def _is_same(saved: str, now: str) -> bool:
    with suppress(ValueError):
        return float(saved) == float(now)
    return saved == now


def _refuse_other_work(folder: Path) -> None:
    """Refuses a folder with other work in it. Logs, data, and the record of a run that saved nothing may be there."""
    if (folder / _STATE).exists():
        raise ValueError(f"{folder} holds a finished run, without its checkpoints. Name another --output_dir")
    modules = {file.name for file in Path(__file__).parents[1].rglob("*.py")}  # which a processor saves with itself
    for file in sorted(folder.iterdir()):
        if file.name in modules or any(map(file.match, _SAVED_FILES)):
            raise ValueError(f"{folder} holds {file.name}, which the run could replace. Name another --output_dir")


def _changes_without_record(setup: FinetuningSetup, checkpoint: Path, trial: Any) -> list[str]:
    """Lists the changed options for a format that records neither model nor optimiser, by the checkpoint's files."""
    if (file := checkpoint / ADAPTER_CONFIG_NAME).is_file():
        rotated = bool(getattr(setup.outline.config, "quarot", False))
        check_base(describe_base(setup.stored, rotated), setup.model, Source(str(checkpoint)).find)
        if os.path.isdir(base := read_json_object(file).get("base_model_name_or_path") or ""):
            theirs = Checkpoint.open(Source(base), mapped=False)
            if _fingerprint_of_weights(theirs) != _fingerprint_of_weights(setup.stored):
                return ["--model"]
    state = _optimizer_state(checkpoint)
    if trial is None or not (groups := state.get("optimizer", state).get("param_groups")):
        return []
    saved, now = groups[0], trial.param_groups[0]
    alike = saved.keys() <= now.keys() or now.keys() <= saved.keys()  # torch adds keys from one release to the next
    return [] if alike and all(saved.get(key) == now.get(key) for key in ("betas", "eps")) else ["--optim or --adam_*"]


def _check_layout(setup: FinetuningSetup, checkpoint: Path | None) -> None:
    if (layout := saved_layout(checkpoint)) is None:
        return
    ranks, tp_size, ep_size = layout["fsdp_size"] * layout["tp_size"], layout["tp_size"], layout["ep_size"]
    if (ranks, tp_size, ep_size) != (setup.ranks, setup.tp_size, setup.ep_size):
        raise ValueError(f"{checkpoint} resumes only on {ranks} ranks, with --tp_size {tp_size} --ep_size {ep_size}")


def _optimizer_file(checkpoint: Path) -> Path | None:
    """Finds a checkpoint's optimiser state, for which DeepSpeed and accelerate's FSDP have names of their own."""
    patterns = "rank_0.pt", "optimizer.pt", "optimizer*", "global_step*"
    return next((file for pattern in patterns for file in checkpoint.glob(pattern)), None)


def _optimizer_state(checkpoint: Path) -> dict[str, Any]:
    """Gives a checkpoint's optimiser state, with its tensors memory-mapped and not read."""
    if (file := _optimizer_file(checkpoint)) is None or file.suffix != ".pt":
        return {}
    return torch.load(file, map_location="cpu", weights_only=True, mmap=True)


def step_of(checkpoint: Path) -> int:
    return read_json_object(checkpoint / _STATE)["global_step"]


def _steps_left(folder: Path, arguments: Any) -> float:
    """Gives the steps that are left, of which only the sign counts.

    A fraction of an epoch is rounded up to a whole step, and then counts as finished.
    """
    state = read_json_object(folder / _STATE)
    if arguments.max_steps > 0:
        return arguments.max_steps - state["global_step"]
    left = (arguments.num_train_epochs - state["epoch"]) * state["global_step"] / max(state["epoch"], 1e-9)
    return math.ceil(round(left, 6))


def _fingerprint_of_weights(stored: Checkpoint) -> str:
    """Hashes the first row of every dense tensor and of some experts, which tells models apart wherever they lie."""
    names = sorted(stored.tensors)
    experts = [name for name in names if ".experts." in name]
    sampled = {name for name in names if ".experts." not in name} | {*experts[:: len(experts) // _SAMPLED_EXPERTS | 1]}
    digest = hashlib.sha256()
    for name, row in sorted(stored.first_rows(sampled)):
        digest.update(name.encode() + row.view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
