"""Stream a reply from a checkpoint. The reasoning goes to standard error, and the answer to standard output."""

import argparse
import math
import sys
from collections import Counter
from dataclasses import replace
from typing import Any

from ..context_values import holding
from ..generation.prompts import prompt_progress
from ..layers.decoder import check_length
from ..models.kimi_k3.chat_kimi_k3 import K31_EFFORTS
from ..serving.replies import chat_reader
from ..serving.sampling import MAX_NEW_TOKENS, Sampling, checked_logits
from .loading import (
    add_model_options,
    default_sampling,
    load_encoder,
    load_model,
    read_config,
    reply_ends,
    with_placement,
)
from .reply_printing import PromptBar, ReplyPrinter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hub name")
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help="a path or a URL; may be repeated")
    parser.add_argument("--max-new-tokens", type=int, default=MAX_NEW_TOKENS, metavar="N", help="default: %(default)s")
    parser.add_argument("--temperature", type=float, metavar="T", help="0 is greedy; default: the model's own, or 1")
    parser.add_argument("--thinking", choices=("off", *K31_EFFORTS), default="max", help="default: %(default)s")
    add_model_options(parser)


def _encode(arguments: argparse.Namespace, encoder: Any) -> Any:
    if arguments.image and not hasattr(encoder, "tokenizer"):
        raise ValueError(f"{arguments.model} has no vision tower or no processor, and cannot take images")
    options = {"thinking": False} if arguments.thinking == "off" else {"reasoning_effort": arguments.thinking}
    images = ({"type": "image", "image": image} for image in arguments.image)
    messages = [{"role": "user", "content": [*images, {"type": "text", "text": arguments.prompt}]}]
    return encoder.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", **options
    )


def run(arguments: argparse.Namespace) -> None:
    if not arguments.prompt.strip() and not arguments.image:
        raise ValueError("The prompt is empty")
    if arguments.max_new_tokens < 1 or not 0 <= (arguments.temperature or 0) < math.inf:
        raise ValueError("--max-new-tokens must be positive, and --temperature must be 0 or more")

    # Everything that can be wrong with the request is found before the weights are read.
    config = read_config(arguments.model)
    sampling = default_sampling(arguments.model)
    if arguments.temperature is not None:
        sampling = replace(sampling, temperature=arguments.temperature)
    inputs = _encode(arguments, load_encoder(arguments.model, config))
    check_length((length := inputs["input_ids"].shape[1]) + 1, text_config := config.get_text_config())
    arguments.max_new_tokens = min(arguments.max_new_tokens, text_config.max_position_embeddings - length)
    with_placement(arguments, _reply, inputs, sampling)


def _reply(arguments: argparse.Namespace, placement: dict[str, Any], inputs: Any, sampling: Sampling) -> None:
    model, draft = load_model(arguments, placement)
    tokenizer = getattr(encoder := load_encoder(arguments.model, model.config), "tokenizer", encoder)
    ends = reply_ends(arguments.model, model.config, tokenizer)
    printer = ReplyPrinter(chat_reader(tokenizer, inputs["input_ids"][0].tolist()))
    with holding(prompt_progress, PromptBar().show):
        out = model.generate(
            **inputs.to(model.device),
            **sampling.for_generate(),
            logits_processor=[lambda ids, scores: sampling.penalised(checked_logits(scores), ids, Counter())],
            max_new_tokens=arguments.max_new_tokens,
            eos_token_id=ends,
            pad_token_id=tokenizer.pad_token_id,
            assistant_model=draft,
            return_dict_in_generate=True,
            streamer=printer,
        )
    if draft is not None:
        print(f"kimi-hf: {out.mean_accepted_tokens:.2f} tokens a step with the draft", file=sys.stderr)
    if int(out.sequences[0, -1]) not in ends:
        print(f"kimi-hf: the reply was cut at {arguments.max_new_tokens} tokens; see --max-new-tokens", file=sys.stderr)
