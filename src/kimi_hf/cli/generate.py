"""Stream a reply from a checkpoint. The reasoning goes to standard error, and the answer to standard output."""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import PROCESSOR_MAPPING, AutoTokenizer, PreTrainedConfig

from ..checkpoint.pretrained import empty_model, model_class_of
from ..generation.prompts import prompt_progress
from ..layers.decoder import check_length
from ..models.dspark.modeling_dspark import load_draft, read_draft_config
from ..models.kimi_k3.chat_kimi_k3 import K31_EFFORTS
from ..models.kimi_k3.processing_kimi_k3 import KimiK3Processor
from ..models.kimi_k3.tokenization_kimi_k3 import KimiK3Tokenizer
from ..parallel.distribution import all_at_once
from ..processing.segments import END_OF_MESSAGE
from .ranks import check_device_count, run_on_ranks
from .reply_printing import Printer, PromptBar, ThinkStreamer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hub name")
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help="a path or a URL; may be repeated")
    parser.add_argument("--max-new-tokens", type=int, default=4096, metavar="N", help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    parser.add_argument("--thinking", choices=("off", *K31_EFFORTS), default="max", help="default: %(default)s")
    parser.add_argument("--draft", metavar="DRAFT", help="a DSpark draft, which gives the same reply sooner")
    layout = parser.add_mutually_exclusive_group()
    layout.add_argument("--device-map", type=Path, metavar="FILE", help="from `kimi-hf plan --json`; default: auto")
    layout.add_argument("--devices", type=int, metavar="N", help="start a process on each, so that all work at once")
    parser.add_argument(
        "--expert-offload",
        choices=("cpu", "disk"),
        help="where experts stay that do not fit the devices; default: host memory, and then the disk",
    )
    parser.add_argument("--expert-cache", metavar="SIZE", help="on each device; default: all that is spare")


def _read_device_map(file: Path) -> dict[str, int | str]:
    try:
        device_map = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not JSON ({error})") from error
    if not isinstance(device_map, dict) or not all(isinstance(device, int | str) for device in device_map.values()):
        raise ValueError(f"{file} does not map the names of modules to devices")
    return device_map


def _encoder(arguments: argparse.Namespace, config: PreTrainedConfig) -> Any:
    if arguments.image and getattr(config, "vision_config", None) is None:
        raise ValueError(f"{arguments.model} has no vision tower, and cannot take images")
    if config.get_text_config().model_type == "kimi_k3_text":
        return (KimiK3Processor if arguments.image else KimiK3Tokenizer).from_pretrained(arguments.model)
    if arguments.thinking not in ("off", "max"):
        raise ValueError(f"--thinking {arguments.thinking} is for Kimi K3. This model takes off or max")
    return (PROCESSOR_MAPPING.get(type(config), None) or AutoTokenizer).from_pretrained(arguments.model)


def _encode(arguments: argparse.Namespace, encoder: Any, is_k3: bool) -> Any:
    content = [
        *({"type": "image", "image": image} for image in arguments.image),
        {"type": "text", "text": arguments.prompt},
    ]
    thinks = arguments.thinking != "off"
    if is_k3:
        options = {"thinking_effort": arguments.thinking} if thinks else {"thinking": False}
    else:
        options = {"thinking": thinks}
    messages = [{"role": "user", "content": content}]
    return encoder.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", **options
    )


def run(arguments: argparse.Namespace) -> None:
    if not arguments.prompt.strip() and not arguments.image:
        raise ValueError("The prompt is empty")
    if arguments.max_new_tokens < 1 or not 0 <= arguments.temperature < math.inf:
        raise ValueError("--max-new-tokens must be positive, and --temperature must be 0 or more")

    # Everything that can be wrong with the request is found before the weights are read.
    model_class = model_class_of(arguments.model)
    config = model_class.config_class.from_pretrained(arguments.model)
    encoder = _encoder(arguments, config)
    inputs = _encode(arguments, encoder, isinstance(getattr(encoder, "tokenizer", encoder), KimiK3Tokenizer))
    check_length(inputs["input_ids"].shape[1], config.get_text_config())
    if arguments.draft is not None:
        read_draft_config(arguments.draft)[1].check_target(empty_model(arguments.model).config)

    if arguments.devices is None:
        device_map = _read_device_map(arguments.device_map) if arguments.device_map else "auto"
        _reply(arguments, inputs, {"device_map": device_map})
    else:
        check_device_count(arguments.devices)
        settings = all_at_once(empty_model(arguments.model), arguments.devices)
        run_on_ranks(arguments.devices, _reply, arguments, inputs, {"distributed_config": settings})


def _reply(arguments: argparse.Namespace, inputs: Any, placement: dict[str, Any]) -> None:
    model_class = model_class_of(arguments.model)
    config = model_class.config_class.from_pretrained(arguments.model)
    tokenizer = getattr(encoder := _encoder(arguments, config), "tokenizer", encoder)
    is_k3 = isinstance(tokenizer, KimiK3Tokenizer)

    # First, so that the devices' memory is shared out with the draft already in it.
    device = torch.empty(0, device=torch.accelerator.current_accelerator(check_available=True) or "cpu").device
    draft = None if arguments.draft is None else load_draft(arguments.draft, device_map=device)
    offload = {"expert_offload": arguments.expert_offload, "expert_cache": arguments.expert_cache}
    model = model_class.from_pretrained(arguments.model, config=config, **placement, **offload)
    sampling = (
        {"do_sample": True, "temperature": arguments.temperature} if arguments.temperature else {"do_sample": False}
    )
    stop = tokenizer.convert_tokens_to_ids(END_OF_MESSAGE) if is_k3 else model.generation_config.eos_token_id
    printer = Printer()
    prompt_progress.set(PromptBar())
    out = model.generate(
        **inputs.to(model.device),
        **sampling,
        max_new_tokens=arguments.max_new_tokens,
        max_length=None,
        eos_token_id=stop,
        pad_token_id=tokenizer.pad_token_id,
        assistant_model=draft,
        return_dict_in_generate=True,
        streamer=tokenizer.reply_streamer(printer) if is_k3 else ThinkStreamer(tokenizer, printer),
    )
    printer(None)
    if draft is not None:
        print(f"kimi-hf: {out.mean_accepted_tokens:.2f} tokens a step with the draft", file=sys.stderr)
    if int(out.sequences[0, -1]) not in (stop if isinstance(stop, list) else [stop]):
        print(f"kimi-hf: the reply was cut at {arguments.max_new_tokens} tokens; see --max-new-tokens", file=sys.stderr)
