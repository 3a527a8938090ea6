"""A fine-tuning run, from its options to its saved result. `kimi-hf finetune` and the example scripts share it."""

import json
import os
import shlex
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import yaml
from tqdm import tqdm
from transformers import HfArgumentParser

from ..upstream.transformers_internals import tensor_parallelism_on_cpus
from .setup import FinetuningSetup
from .tables import fingerprint

RUN_RECORD = "run_settings.json"
# A checkpoint means something else under other values of these, or would override them unseen.
_SAME_THROUGHOUT = (
    *("full", "expand_experts", "lora_rank", "lora_alpha", "lora_vision", "lora_experts", "thinking", "in_patch_limit"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "seed", "data_seed", "max_length", "packing"),
    *("learning_rate", "lr_scheduler_type", "weight_decay"),
)
_PATIENCE = 5  # seconds

MakeTrainer = Callable[[FinetuningSetup, Any], Any]


def finetune(make_trainer: MakeTrainer, arguments_class: type, argv: Sequence[str] | None = None) -> Any:
    """A script's `main`. It trains, from the last checkpoint in --output_dir if there is one, and saves the result.

    `make_trainer` gets a `FinetuningSetup`, and an `arguments_class` such as `TrainingArguments`. Returns its trainer.
    """
    try:
        argv = with_file_options(sys.argv[1:] if argv is None else argv)
        trainer, setup, record = prepare(make_trainer, parser_for(arguments_class, argv, make_trainer.__doc__), argv)
    except (ValueError, OSError, ImportError) as error:
        sys.exit(str(error))
    train(trainer, setup, record)
    if dist.is_initialized():
        dist.destroy_process_group()
    return trainer


def with_file_options(argv: Sequence[str]) -> list[str]:
    """A YAML or JSON file, first or after --config, stands for its options. Those on the command line win."""
    argv, words = list(argv), []
    if "--config" in argv[:-1]:
        file = argv.pop(at := argv.index("--config") + 1)
        del argv[at - 1]
    elif argv and not argv[0].startswith("-"):
        file = argv.pop(0)
    else:
        return argv
    try:
        options = (json.loads if file.lower().endswith(".json") else yaml.safe_load)(Path(file).read_bytes())
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"{file} cannot be read: {' '.join(str(error).split())}") from None
    if not isinstance(options, dict):
        raise ValueError(f"{file} must map options to their values, as in `model: /models/Kimi-K3`")
    for name, value in options.items():
        if value is False and str(name).endswith("_strategy"):  # YAML reads `no` so
            value = "no"
        if isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        elif value is not None:
            words.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return words + argv


def parser_for(arguments_class: type, argv: Sequence[str], description: str | None, **options: Any) -> HfArgumentParser:
    parser = HfArgumentParser(
        (FinetuningSetup, arguments_class), description=description, allow_abbrev=False, **options
    )
    parser.set_defaults(
        activation_checkpointing=True,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        logging_steps=10,
        save_steps=100,
        save_total_limit=2,
        max_length=8192,  # as `kimi-hf plan` assumes
        use_cpu=not torch.accelerator.is_available(),
        bf16=torch.accelerator.is_available(),
    )
    given = parser.parse_args(argv)
    parser.set_defaults(learning_rate=1e-5 if given.full else 1e-4, eval_strategy="epoch" if given.eval_file else "no")
    return parser


def prepare(
    make_trainer: MakeTrainer, parser: HfArgumentParser, argv: Sequence[str], checked: bool = False
) -> tuple[Any, FinetuningSetup, dict[str, str]]:
    """`checked` says that another process has checked the data, and has described the run."""
    setup, arguments = parser.parse_args_into_dataclasses(argv, look_for_args_file=False)
    record = check_resuming(setup, arguments, int(os.environ.get("WORLD_SIZE", 1)))
    setup.arguments, setup.checks = arguments, not checked
    with _for_its_layout(setup, arguments):
        return make_trainer(setup, arguments), setup, record


def _for_its_layout(setup: FinetuningSetup, arguments: Any) -> AbstractContextManager[None]:
    return tensor_parallelism_on_cpus() if setup.tp_size > 1 and arguments.use_cpu else nullcontext()


def train(trainer: Any, setup: FinetuningSetup, record: dict[str, str]) -> None:
    folder, leads = Path(trainer.args.output_dir), trainer.is_world_process_zero()
    checkpoint = trainer.args.resume_from_checkpoint or trainer.last_checkpoint()
    if leads:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / RUN_RECORD).write_text(json.dumps(record, indent=1) + "\n")
        trained = sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad)
        print(f"Training {trained:,} parameters, from {checkpoint or 'the start'}.", flush=True)
    with _showing_first_step(trainer), _for_its_layout(setup, trainer.args):
        trainer.train(checkpoint)
    trainer.save_model()
    trainer.save_state()
    if leads:
        print(_next_steps(setup, folder), flush=True)


@contextmanager
def _showing_first_step(trainer: Any) -> Iterator[None]:
    """Trainer's bar stands still while kernels are compiled and tuned, which takes minutes on a new machine."""
    from transformers import TrainerCallback  # which imports PEFT, and that takes seconds

    done = threading.Event()

    class FirstStep(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            done.set()

    def tick() -> None:
        if trainer.is_world_process_zero() and not done.wait(_PATIENCE):
            text = "The first step also compiles and tunes kernels, once for each machine"
            with tqdm(desc=text, bar_format="{desc}: {elapsed}", leave=False) as bar:
                while not done.wait(_PATIENCE):
                    bar.refresh()

    trainer.add_callback(callback := FirstStep())
    (thread := threading.Thread(target=tick, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        trainer.remove_callback(callback)


def _next_steps(setup: FinetuningSetup, folder: Path) -> str:
    model, result, merged = (shlex.quote(str(x)) for x in (setup.model, folder, f"{folder}-merged"))
    loaded = result if setup.full else f"{model} --adapter {result}"
    packs = f"{result} {merged}" if setup.full else f"{model} {merged} --adapter {result}"
    return (
        f"Saved in {folder}.\n  Run it:    kimi-hf chat {loaded}\n  Serve it:  kimi-hf serve {loaded}\n"
        f"  {'Pack it: ' if setup.full else 'Merge it:'}  kimi-hf convert {packs} --to mxfp4"
    )


def check_resuming(setup: FinetuningSetup, arguments: Any, ranks: int) -> dict[str, str]:
    """Raises if the folder holds another run. Returns this run's record."""
    given = vars(arguments) | vars(setup) | {"lora_alpha": setup.lora_alpha or 2 * setup.lora_rank}
    record = {name: str(getattr(given[name], "value", given[name])) for name in _SAME_THROUGHOUT if name in given}
    record |= {"train_file": fingerprint(setup.train_file), "nproc-per-node": str(ranks)}

    resumed = arguments.resume_from_checkpoint
    for folder in (Path(arguments.output_dir), *([Path(resumed).parent] if isinstance(resumed, str) else [])):
        if not any(folder.glob("trainer_state.json")) and not any(folder.glob("checkpoint-*/trainer_state.json")):
            continue
        saved = json.loads((folder / RUN_RECORD).read_bytes()) if (folder / RUN_RECORD).is_file() else {}
        if not saved and not resumed and _is_finished(folder, arguments):
            raise ValueError(f"{folder} holds a finished run, with no record of its data. Name another --output_dir")
        if changed := [f"--{name}" for name in saved if saved[name] != record.get(name, saved[name])]:
            raise ValueError(f"{folder} holds a run with another {', '.join(changed)}. Name another --output_dir")
    return record


def _is_finished(folder: Path, arguments: Any) -> bool:
    """Whether its run has ended, and this one is no longer."""
    if not (folder / "trainer_state.json").is_file():
        return False
    state = json.loads((folder / "trainer_state.json").read_bytes())
    if arguments.max_steps > 0:
        return arguments.max_steps <= state["global_step"]
    return arguments.num_train_epochs <= state["epoch"]
