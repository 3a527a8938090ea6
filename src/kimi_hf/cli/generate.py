"""Stream a reply from a checkpoint. The reasoning goes to standard error, and the answer to standard output."""

import argparse
import math
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..generation.token_choice import checked_logits
from ..layers.decoder import check_length
from ..models.kimi_k3.chat_kimi_k3 import K31_EFFORTS
from ..serving.engine import Engine
from ..serving.replies import chat_reader
from ..serving.sampling import MAX_NEW_TOKENS, Sampling
from ..terminal import plain
from .loading import (
    add_model_options,
    checked_placement,
    default_sampling,
    load_encoder,
    load_model,
    open_requests,
    read_config,
    reply_ends,
)
from .prompt_files import PromptFile, answer_file
from .reply_printing import PromptBar, ReplyPrinter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hub name")
    # With `nargs="?"`, argparse would not find it after an option.
    parser.add_argument("prompt", metavar="PROMPT", help="unless there is an --input").required = False
    parser.add_argument(
        "--input", type=Path, metavar="FILE", help="JSON Lines, with a prompt or a chat request on each"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="for its answers; default: FILE.answers.jsonl")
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
    if (arguments.prompt is None) == (arguments.input is None):
        raise ValueError("Give either a PROMPT or --input")
    if arguments.max_new_tokens < 1 or not 0 <= (arguments.temperature or 0) < math.inf:
        raise ValueError("--max-new-tokens must be positive, and --temperature must be 0 or more")
    if arguments.input is not None:
        return _answer_file(arguments)
    if arguments.output is not None:
        raise ValueError("--output goes with --input")
    if not arguments.prompt.strip() and not arguments.image:
        raise ValueError("The prompt is empty")

    # Everything that can be wrong with the request is found before the weights are read.
    config = read_config(arguments.model)
    sampling = default_sampling(arguments.model)
    if arguments.temperature is not None:
        sampling = replace(sampling, temperature=arguments.temperature)
    inputs = _encode(arguments, load_encoder(arguments.model, config))
    check_length((length := inputs["input_ids"].shape[1]) + 1, text_config := config.get_text_config())
    arguments.max_new_tokens = min(arguments.max_new_tokens, text_config.max_position_embeddings - length)
    _reply(arguments, checked_placement(arguments), inputs, sampling)


def _answer_file(arguments: argparse.Namespace) -> None:
    if arguments.image:
        raise ValueError("With --input, each line names its own `images`")
    requests = open_requests(arguments.model, arguments.model, arguments.max_new_tokens, sys.maxsize)
    defaults = {} if arguments.thinking == "max" else {"reasoning_effort": arguments.thinking.replace("off", "none")}
    defaults |= {} if arguments.temperature is None else {"temperature": arguments.temperature}
    requests.chat({"messages": [{"role": "user", "content": ""}]} | defaults)  # or every line would fail
    names = (
        name and (str(Path(name).resolve()) if Path(name).exists() else name)
        for name in (arguments.model, arguments.adapter)
    )
    prompts, placement = (
        PromptFile(arguments.input, requests, defaults, [*names, arguments.max_new_tokens]),
        checked_placement(arguments),
    )
    output = arguments.output or arguments.input.with_suffix(".answers.jsonl")
    answer_file(
        prompts, output, lambda: Engine(*load_model(arguments, placement), requests.grammars, None, offline=True)
    )
    print(f"kimi-hf: the answers are in {plain(str(output))}", file=sys.stderr)


def _reply(arguments: argparse.Namespace, placement: dict[str, Any], inputs: Any, sampling: Sampling) -> None:
    model, draft = load_model(arguments, placement, batched=False)
    tokenizer = getattr(encoder := load_encoder(arguments.model, model.config), "tokenizer", encoder)
    ends = reply_ends(arguments.model, model.config, tokenizer)
    printer = ReplyPrinter(chat_reader(tokenizer, inputs["input_ids"][0].tolist()))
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
        _on_prefill=PromptBar().show,
    )
    if draft is not None:
        print(f"kimi-hf: {out.mean_accepted_tokens:.2f} tokens a step with the draft", file=sys.stderr)
    if int(out.sequences[0, -1]) not in ends:
        print(f"kimi-hf: the reply was cut at {arguments.max_new_tokens} tokens; see --max-new-tokens", file=sys.stderr)
