"""A fine-tuning run, from its options to its saved result. `kimi-hf finetune` and the example scripts share it."""

import os
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist
from tqdm import tqdm
from transformers import HfArgumentParser
from transformers.utils import CONFIG_NAME

from ..checkpoint.files import Source
from ..formats.advice import format_for_host
from ..terminal import plain
from ..upstream.transformers_internals import tensor_parallelism_on_cpus
from .options import (
    check_arguments,
    given_options,
    parser_for,
    refuse_hidden_batching,
    trial_optimizer,
    with_file_options,
)
from .preview import SKIPPED_FILE
from .run_folder import (
    Settings,
    adopt_settings,
    check_resuming,
    find_checkpoint,
    locked,
    output_folder,
    step_of,
    write_record,
)
from .setup import FinetuningSetup
from .step_plan import StepPlan

_PATIENCE = 5  # seconds

MakeTrainer = Callable[[FinetuningSetup, Any], Any]


@dataclass
class Run:
    setup: FinetuningSetup
    folder: Path
    checkpoint: Path | None
    record: Settings  # the first rank alone has it


def finetune(make_trainer: MakeTrainer, arguments_class: type, argv: Sequence[str] | None = None) -> Any:
    """Runs a script's fine-tuning, from the last checkpoint in --output_dir if there is one, and saves the result.

    `make_trainer` gets a `FinetuningSetup`, and an `arguments_class` such as `TrainingArguments`. Returns its trainer.
    """
    with ExitStack() as stack:
        try:
            argv = with_file_options(sys.argv[1:] if argv is None else argv)
            parser = parser_for(arguments_class, argv, make_trainer.__doc__)
            trainer, run = stack.enter_context(prepared(make_trainer, parser, argv))
        except (ValueError, OSError, ImportError) as error:
            sys.exit(plain(error))
        train(trainer, run)
    if dist.is_initialized():
        dist.destroy_process_group()
    return trainer


@contextmanager
def opened(setup: FinetuningSetup, arguments: Any, given: Collection[str]) -> Iterator[Run]:
    """Checks the options and the folder, which stays locked. `given` names the options that the user has set."""
    folder, leads = output_folder(setup, arguments), os.environ.get("RANK", "0") == "0"
    setup.arguments, setup.given = arguments, given
    check_arguments(arguments)
    trial = trial_optimizer(arguments, setup.outline)
    with locked(folder) if leads else nullcontext():
        adopt_settings(setup, checkpoint := find_checkpoint(folder, arguments), given)
        if not setup.lenient:  # an earlier release's run resumes with the batches that it began with
            refuse_hidden_batching(arguments, setup.ranks)
        yield Run(
            setup, folder, checkpoint, check_resuming(setup, arguments, folder, checkpoint, trial) if leads else {}
        )


@contextmanager
def prepared(
    make_trainer: MakeTrainer, parser: HfArgumentParser, argv: Sequence[str], steps: StepPlan | None = None
) -> Iterator[tuple[Any, Run]]:
    """Gives the trainer and its run. `steps` is the `setup.steps` of any process that has checked the data already."""
    setup, arguments = parser.parse_args_into_dataclasses(argv, look_for_args_file=False)
    setup.steps = steps
    with opened(setup, arguments, given_options(parser, argv)) as run:
        with _for_its_layout(setup, arguments):
            trainer = make_trainer(setup, arguments)
        if Path(trainer.args.output_dir) != run.folder:
            raise ValueError(f"The trainer would write to {trainer.args.output_dir}. Give that as --output_dir")
        yield trainer, run


def _for_its_layout(setup: FinetuningSetup, arguments: Any) -> AbstractContextManager[None]:
    return tensor_parallelism_on_cpus() if setup.tp_size > 1 and arguments.use_cpu else nullcontext()


def train(trainer: Any, run: Run) -> None:
    """Trains and saves. A signal to stop ends the process after a checkpoint, with a shell's status for that signal."""
    from .progress import plot_loss  # these import PEFT, and that takes seconds
    from .safeguards import EarlyStopping, StopSignals

    trainer._weighs_batches = not run.setup.lenient  # an earlier release's best loss is a mean of the batches' means
    if run.setup.early_stopping_patience:
        trainer.add_callback(EarlyStopping(run.setup.early_stopping_patience))
    if leads := trainer.is_world_process_zero():
        run.record |= steps.record if (steps := run.setup.steps) else {}
        write_record(run.folder, run.record)
        if steps and steps.skipped:
            lines = "".join(f"{plain(line)}\n" for line in steps.skipped)
            (run.folder / SKIPPED_FILE).write_text(lines, encoding="utf-8", errors="replace")
        trained = sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad)
        print(plain(f"Training {trained:,} parameters, from {run.checkpoint or 'the start'}."), flush=True)
    first_step = step_of(run.checkpoint) if run.checkpoint else 0
    try:
        with StopSignals(announces=leads):  # with no gap between the last step and the saving
            with _attending(trainer, run), _for_its_layout(run.setup, trainer.args):
                trainer.train(run.checkpoint and str(run.checkpoint))
            trainer.save_model()
            trainer.save_state()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    if leads:
        if trainer.state.global_step == first_step:
            print("No step was taken, since this run had finished. To train anew, name another --output_dir.")
        print(plain(plot_loss(trainer.state.log_history, run.folder)))
        print(plain(_next_steps(run.setup, run.folder)), flush=True)


@contextmanager
def _attending(trainer: Any, run: Run) -> Iterator[None]:
    """Gives each checkpoint the run's record, and says why the first step is slow.

    Trainer's bar stands still while kernels are compiled and tuned, which takes minutes on a new machine.
    """
    from transformers import TrainerCallback  # which imports PEFT, and that takes seconds

    done = threading.Event()

    class Attendant(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            done.set()

        def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.is_world_process_zero and (folder := run.folder / f"checkpoint-{state.global_step}").is_dir():
                write_record(folder, run.record)

    def tick() -> None:
        if trainer.is_world_process_zero() and not done.wait(_PATIENCE):
            text = "The first step also compiles and tunes kernels, once for each machine"
            with tqdm(desc=text, bar_format="{desc}: {elapsed}", leave=False) as bar:
                while not done.wait(_PATIENCE):
                    bar.refresh()

    trainer.add_callback(callback := Attendant())
    (thread := threading.Thread(target=tick, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        trainer.remove_callback(callback)


def _next_steps(setup: FinetuningSetup, folder: Path) -> str:
    # `convert` takes a folder, and a model from the Hub has one in the cache.
    config = None if os.path.isdir(setup.model) else Source.of(setup.model, {}).find(CONFIG_NAME)
    names = setup.model, config.parent if config else setup.model, folder, f"{folder}-merged"
    model, source, result, merged = (shlex.quote(str(name)) for name in names)
    loaded = result if setup.full else f"{model} --adapter {result}"
    packs = f"{result} {merged}" if setup.full else f"{source} {merged} --adapter {result}"
    thinking = "" if setup.mode == "max" else f" --thinking {setup.mode}"
    return (
        f"Saved in {folder}.\n  Run it:    kimi-hf chat {loaded}{thinking}\n"
        f"  Serve it:  kimi-hf serve {loaded}{thinking}\n"
        f"  {'Pack it: ' if setup.full else 'Merge it:'}  kimi-hf convert {packs} --to {format_for_host()}"
    )
