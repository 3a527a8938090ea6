"""The method `grpo`: TRL's trainer, generating through the model's scheduler.

TRL gives each process prompts of its own. Here all ranks share each layer, so all must have the same prompts,
completions and rewards, in the same order.
"""

# ruff: noqa: RUF009 - `option` returns a field
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from transformers import AutoProcessor, GenerationConfig, PreTrainedModel
from trl import GRPOConfig, GRPOTrainer

from ..upstream.methods import Generation, GroupTraining, Stock
from ..upstream.patches import patch_during
from ..upstream.transformers_internals import keep_prompts_undivided
from .command_options import CommandOptions, Method
from .data_options import option
from .options import json_option
from .prompts_to_reward import PromptCollator
from .records import has_answer
from .rewards import Reward, load_rewards, locating_errors, with_unanswered_last
from .setup import FinetuningSetup
from .trl_trainers import OnCheckedData, refuse_adapted_head, trl_defaults

_SPLITS = {True: "train_dataset", False: "eval_dataset"}  # by whether the model is training
# What --generation_kwargs may hold: the rules that a batch follows, and that leave one sampled completion for a prompt.
_RULES = (
    *("bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens", "no_repeat_ngram_size"),
    *("min_new_tokens", "eos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"),
)
# The loss or the plan reads these from their own options.
_OWN_OPTIONS = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
_OWN_OPTIONS["max_new_tokens"] = "max_completion_length"
_COUNTS = (
    *("max_completion_length", "num_iterations", "num_generations_eval"),
    *("steps_per_generation", "generation_batch_size"),
)


@dataclass
class GroupArguments(CommandOptions, GRPOConfig):
    reward_funcs: list[str] | None = option(None, "exact_answer, which is the default, FILE.py or FILE.py:FUNCTION")
    max_length: int | None = option(None, "of a prompt, in tokens")

    def __post_init__(self) -> None:
        with patch_during(type(self), "world_size", 1):  # by which TRL multiplies the batch
            super().__post_init__()


class _GroupTrainer(OnCheckedData, GRPOTrainer):
    def __init__(self, setup: FinetuningSetup, arguments: Any, collator: Any, data: Mapping[str, Any]) -> None:
        self._collator, self._records = collator, data
        self._encoded: list[dict[str, Any]] = []  # the prompts that are being completed, scored or learnt from
        self._own_metrics: dict[str, list[float]] = defaultdict(list)
        # A reward function may be slow, random, or a paid service. The first rank alone calls it.
        rewards = [x if arguments.process_index == 0 else _stand_in(x) for x in _rewards(arguments)]
        places = {key: range(len(records)) for key, records in data.items()}
        super().__init__(setup, arguments, places, reward_funcs=rewards, processing_class=collator.processor)
        self.rollout_func = self._complete
        keep_prompts_undivided(self)  # since `GroupArguments` has not multiplied them

    @GroupTraining.generate_and_score
    def _look_up_records(self, stock: Stock, places: Sequence[int]) -> dict[str, Any]:
        records = {place: self._records[_SPLITS[self.model.training]][place] for place in places}
        encoded = {place: self._collator.encode(record) for place, record in records.items()}
        self._encoded = [encoded[place] for place in places]
        keys = dict.fromkeys(key for record in records.values() for key in record["columns"])
        rows = [keys | records[x]["columns"] | {"prompt": records[x]["conversation"]["messages"]} for x in places]
        self._share_seed()
        try:
            with _as_one_process():
                batch = stock(rows)
            batch["num_items_in_batch"] = batch["num_items_in_batch"] * self.args.world_size  # which the loss divides
            return batch | {"encoded": self._encoded}  # TRL shuffles and splits a list with its rows
        finally:
            self._encoded = []

    def compute_loss(self, model: Any, inputs: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        self._encoded = inputs["encoded"]
        try:
            return super().compute_loss(model, inputs, *args, **kwargs)
        finally:
            self._encoded = []

    def _complete(self, *_: Any) -> dict[str, Any]:
        model, training = self.model.get_base_model(), self.model.training
        self.model.eval()
        try:
            outputs = model.generate_batch(self._encoded, generation_config=self.generation_config, progress_bar=False)
        finally:
            self.model.train(training)
        if errors := [output.error for output in outputs.values() if output.error]:
            raise RuntimeError(f"A completion failed: {errors[0]}")
        completions = [list(output.generated_tokens) for output in outputs.values()]
        prompts = [x["input_ids"][0].tolist() for x in self._encoded]
        return {"prompt_ids": prompts, "completion_ids": completions, "logprobs": None}

    @GroupTraining.log_probabilities
    def _with_images(self, stock: Stock, model: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL calls the model on one run of rows after another. Each of its releases carries images in its own way."""
        rows = iter(self._encoded)

        def seeing(**inputs: Any) -> Any:
            shown = [x for x in itertools.islice(rows, len(inputs["input_ids"])) if "pixel_values" in x]
            keys = ("pixel_values", "image_grid_thw") if shown else ()
            return model(**inputs, **{key: torch.cat([x[key] for x in shown]).to(self.args.device) for key in keys})

        return stock(seeing, *args, **kwargs)

    @GroupTraining.calculate_rewards
    def _from_the_first_rank(self, stock: Stock, inputs: Any, prompts: Any, completions: Any, ids: Any) -> torch.Tensor:
        with locating_errors():
            rewards = stock(inputs, prompts, completions, ids)  # [ranks * completions, functions]
        self._share_seed()  # TRL shuffles the completions next
        most = self.generation_config.max_new_tokens
        answered = [has_answer(x[-1]) or len(own) < most for x, own in zip(completions, ids, strict=True)]
        group = self.num_generations if self.model.training else self.num_generations_eval
        return with_unanswered_last(rewards[: len(inputs)], self.reward_weights, answered, group)

    def _share_seed(self) -> None:
        seed = torch.randint(1 << 62, (1,)).to(self.args.device)
        if self.args.world_size > 1:
            dist.broadcast(seed, 0)
        torch.manual_seed(int(seed))

    @GroupTraining.log_metric
    def _keep_on_this_rank(self, _: Stock, name: str, value: float) -> None:
        self._own_metrics[name].append(value)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        prefix = "" if self.model.training else "eval_"
        logs |= {prefix + name: fmean(values) for name, values in self._own_metrics.items()}
        self._own_metrics.clear()
        super().log(logs, *args, **kwargs)


@contextmanager
def _as_one_process() -> Iterator[None]:
    """Keeps TRL from gathering what each rank has all of.

    The copies would count in the rewards' deviation and in the log, and the texts would be sent as pickles.
    """
    with (
        patch_during(sys.modules[GRPOTrainer.__module__], "gather_object", list),
        patch_during(Accelerator, "gather", lambda _, own: own),
        patch_during(Accelerator, "process_index", 0),
    ):
        yield


def _rewards(arguments: Any) -> list[Reward]:
    return load_rewards(arguments.reward_funcs or ["exact_answer"])


def _stand_in(reward: Reward) -> Reward:
    def no_reward(completions: Sequence[Any], **_: Any) -> list[float]:
        return [0.0] * len(completions)

    no_reward.__name__ = reward.__name__
    return no_reward


def _try_generation_kwargs(arguments: Any, outline: PreTrainedModel) -> None:
    """Applies each rule to one row of scores, since some check their tokens only then."""
    vocabulary = outline.config.get_text_config().vocab_size
    for name, value in json_option("generation_kwargs", arguments.generation_kwargs).items():
        if name in _OWN_OPTIONS:
            raise ValueError(f"--generation_kwargs takes no `{name}`. Give --{_OWN_OPTIONS[name]}")
        if name not in _RULES:
            raise ValueError(f"--generation_kwargs takes no `{name}`, only {', '.join(_RULES)}")
        try:
            settings = GenerationConfig(**{"max_length": 2, "eos_token_id": 0, "pad_token_id": 0, name: value})
            Generation.prepare_tokens.of(outline)(settings, True, "cpu")
            rules = Generation.logits_processors.of(outline)(settings, 1, device="cpu")
            rules(torch.zeros(1, 1, dtype=torch.int64), torch.zeros(1, vocabulary))
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"--generation_kwargs has a bad `{name}`: {error}") from None


def _collator(setup: FinetuningSetup, arguments: Any) -> PromptCollator:
    if setup.tp_size != setup.ranks:
        raise ValueError(f"--method grpo generates on all ranks at once, and needs --tp_size {setup.ranks}")
    refuse_adapted_head(setup)
    _try_generation_kwargs(arguments, setup.outline)
    rewards = _rewards(arguments)
    if arguments.reward_weights is not None and len(arguments.reward_weights) != len(rewards):
        raise ValueError(f"--reward_weights needs a number for each of {', '.join(x.__name__ for x in rewards)}")
    options = {"max_length": arguments.max_length, **setup.chat_options}
    processor = AutoProcessor.from_pretrained(setup.model)
    return PromptCollator(processor, rewards, arguments.max_completion_length, **options)


def _defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    for name, least in ({"num_generations": 2} | dict.fromkeys(_COUNTS, 1)).items():
        if given.get(name, least) < least:
            raise ValueError(f"--{name} must be {least} or more")
    if given.get("temperature", 1) <= 0:
        raise ValueError("--temperature must be above 0, since GRPO compares completions that differ")
    for name in ("top_p", "min_p", "top_entropy_quantile"):
        if not 0 <= given.get(name, 1) <= 1:
            raise ValueError(f"--{name} must be from 0 to 1")
    if given.get("repetition_penalty", 1) <= 0:
        raise ValueError("--repetition_penalty must be above 0")
    if given.get("dataloader_drop_last"):  # it would drop only the prompts for evaluation
        raise ValueError("--method grpo takes no --dataloader_drop_last: it always trains on full batches")
    if given.get("metric_for_best_model", "reward") not in ("reward", "eval_reward"):
        raise ValueError("--metric_for_best_model must be reward, since GRPO's loss does not fall as a model learns")
    group = given.get("num_generations", GRPOConfig.num_generations)
    defaults = {"per_device_train_batch_size": group, "max_completion_length": 4096, "log_multimodal": False}
    defaults["per_device_eval_batch_size"] = given.get("num_generations_eval", group)
    if given.keys() & {"early_stopping_patience", "load_best_model_at_end"}:
        defaults["metric_for_best_model"] = "reward"
    else:  # a step generates thousands of tokens in turn, and a whole run may have only 100 steps
        defaults["save_steps"] = 10
    return trl_defaults(GRPOConfig, given) | defaults


GRPO = Method(GroupArguments, _collator, _GroupTrainer, _defaults)
