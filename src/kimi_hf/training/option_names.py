"""Says which option was meant by one that a run does not have."""

import argparse
from collections.abc import Collection, Sequence
from difflib import get_close_matches

# LLaMA-Factory's names, and then those of ms-swift, TRL and earlier releases of transformers.
_OUR_NAMES = {
    "model_name_or_path": "model",
    "adapter_name_or_path": "adapter",
    "stage": "method",
    "dataset": "train_file",
    "eval_dataset": "eval_file",
    "val_size": "eval_share",
    "max_samples": "max_records",
    "interleave_probs": "train_weights",
    "media_dir": "image_root",
    "cutoff_len": "max_length",
    "mask_history": "last_turn_only",
    "enable_thinking": "thinking",
    "image_max_pixels": "in_patch_limit",
    "lora_target": "lora_targets",
    "early_stopping_steps": "early_stopping_patience",
    "pref_beta": "beta",
    "pref_loss": "loss_type",
    "kto_chosen_weight": "desirable_weight",
    "kto_rejected_weight": "undesirable_weight",
    "val_dataset": "eval_file",
    "split_dataset_ratio": "eval_share",
    "rlhf_type": "method",
    "target_modules": "lora_targets",
    "dataset_name": "train_file",
    "lora_r": "lora_rank",
    "lora_target_modules": "lora_targets",
    "max_seq_length": "max_length",
    "evaluation_strategy": "eval_strategy",
    "batch_size": "per_device_train_batch_size",
    "epochs": "num_train_epochs",
    "lr": "learning_rate",
}
_ADVICE = {
    name: advice
    for names, advice in (
        ("finetuning_type train_type use_peft", "LoRA is the default, and --full trains the weights themselves"),
        ("dataset_dir", "Give the files' paths to --train_file"),
        ("freeze_vision_tower freeze_multi_modal_projector", "LoRA leaves it alone, unless --lora_vision is given"),
        ("warmup_ratio", "Use --warmup_steps, which takes a share too"),
        ("template", "Leave it out: the model's own chat format is used"),
        ("packing neat_packing", "Leave it out: batches are filled by default, up to --max_batch_tokens"),
        ("config", "Name one file of options, first or after --config. It cannot name another"),
        ("plot_loss", "Leave it out: the loss is always plotted"),
        ("overwrite_output_dir", "Leave it out: a run resumes, and another --output_dir starts anew"),
        ("trust_remote_code flash_attn overwrite_cache preprocessing_num_workers", "Leave it out: it is not needed"),
    )
    for name in names.split()
}
_METHODS_WITH = {
    **dict.fromkeys(("beta", "loss_type"), "dpo, kto or grpo"),
    **dict.fromkeys(("desirable_weight", "undesirable_weight"), "kto"),
    **dict.fromkeys(("reward_funcs", "reward_weights", "num_generations", "max_completion_length"), "grpo"),
    "temperature": "grpo",
}


def refuse_unknown_options(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """Raises with a line for each unknown option, so that another tool's file of options is mended in one go."""
    # A required option may be missing only because it is misspelt.
    known, others = parser.parse_known_args(["--model=", "--train_file=", *argv])
    unknown = dict.fromkeys(word[2:].partition("=")[0] for word in others if word.startswith("--"))
    if unknown:
        names = {*vars(known), "help_all"}
        raise ValueError("\n".join(f"There is no option --{name}. {_advice(name, names)}" for name in unknown))


def _advice(name: str, names: Collection[str]) -> str:
    name = name.lower().replace("-", "_")
    if not (nearest := get_close_matches(name, {*names, *_OUR_NAMES, *_ADVICE, *_METHODS_WITH}, 1, 0.7)):
        return "--help_all lists them all"
    meant = nearest[0] if nearest[0] in names else _OUR_NAMES.get(nearest[0], nearest[0])
    if meant in names:
        return f"Did you mean --{meant}?"
    if meant in _METHODS_WITH and "method" in names:
        return f"--{meant} needs --method {_METHODS_WITH[meant]}"
    return _ADVICE.get(meant, "--help_all lists them all")
