"""Fine-tune by LoRA or in full. The same command resumes a run that was cut short."""

import argparse

# Each method's help fits two screens of 80 by 24.
_HELP = """\
usage: kimi-hf finetune [FILE] --model MODEL --train_file DATA --output_dir DIR

{summary}
Options may also come from a YAML or JSON FILE, first or after --config.

The run:
  --model MODEL            a folder or a Hub name
  --output_dir DIR         gets the result, the checkpoints and a plot
  --method NAME            sft, dpo, kto or grpo. Each has its own --help
  --devices N              start a process on each, so that all work at once
  --dry_run                check all, print the steps and their time, and stop
The data:
  --train_file DATA ...    JSONL, JSON, CSV, text, Parquet, folder or Hub name
  --train_weights W ...    how often an epoch has each file's records
  --eval_file DATA         evaluated after each epoch
  --eval_share S           or hold out a share of the data, such as 0.05
  --max_records N          read only the first so many of each file
  --rename_columns A=B ... read a column under another name
  --ignore_columns KEY ... leave out these keys
  --skip_bad_records       list them, and train on the others
  --max_length N           in tokens. Default: over 8,192 is a bad record
  --thinking True|False    default: {thinking}
What is trained:
  --adapter DIR            a saved LoRA to go on from
  --lora_rank N            default: 8, with a --lora_alpha of twice that
  --lora_targets NAME ...  such as q_proj o_proj. Default: every linear module
  --lora_experts LAYERS    the routed experts too: all, or such as 5,80-92
  --lora_vision            the vision tower and the projector too
The steps:
  --learning_rate RATE     default: {rate}
  --num_train_epochs N     default: 3. Or give --max_steps
  --max_batch_tokens N     fill each batch up to so many. Default: planned
  --save_steps N           between checkpoints. Default: 100, or 10 for grpo
  --early_stopping_patience N
                           stop after N evaluations that are no better
With --method {method}:
{own}

--help_all lists every option of this method, the trainer's own included."""
_OF_METHOD = {
    "sft": """\
  --last_turn_only         learn only what follows the user's last message
  --full                   train the weights themselves, and no adapter""",
    "dpo": """\
  --beta B                 higher stays nearer to the reference. Default: 0.1
  --loss_type NAME ...     default: sigmoid""",
    "kto": """\
  --beta B                 higher stays nearer to the reference. Default: 0.1
  --desirable_weight W     of good answers in the loss. Default: 1
  --undesirable_weight W   of bad answers in the loss. Default: 1""",
    "grpo": """\
  --reward_funcs NAME ...  exact_answer (default), FILE.py or FILE.py:FUNCTION
  --reward_weights W ...   one for each function
  --num_generations N      completions for each prompt. Default: 8
  --max_completion_length N
                           in tokens. Default: 4,096
  --beta B                 the weight of the KL term. Default: 0""",
}


def run(arguments: argparse.Namespace) -> None:
    from ..training.command_options import named_method  # here, since these would slow every other command
    from ..training.options import with_file_options

    argv = with_file_options(arguments.words)
    if {"-h", "--help"} & {*argv}:
        method = named_method(argv)
        rate = "1e-4, or 1e-5 with --full" if method == "sft" else "1e-5"
        thinking = "on" if method == "grpo" else "on for each record that has reasoning"
        print(_HELP.format(summary=__doc__, method=method, own=_OF_METHOD[method], rate=rate, thinking=thinking))
        raise SystemExit(0)

    from .finetune_trainer import start  # which imports Trainer, and that takes seconds

    start(argv, f"{__doc__} Options may also come from a YAML or JSON file, first or after --config.")
