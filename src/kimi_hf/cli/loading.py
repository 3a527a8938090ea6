"""The options that name, place and adapt a model, for every command that runs one."""

import argparse
import base64
from pathlib import Path
from typing import Any

import torch
from transformers import PROCESSOR_MAPPING, AutoTokenizer, PreTrainedConfig
from transformers.utils import GENERATION_CONFIG_NAME, IMAGE_PROCESSOR_NAME, PROCESSOR_NAME

from ..checkpoint.files import Source
from ..checkpoint.json_files import read_json_object
from ..checkpoint.pretrained import model_class_of
from ..models.dspark.modeling_dspark import load_draft, read_draft_config
from ..models.kimi_k3.processing_kimi_k3 import KimiK3Processor
from ..models.kimi_k3.tokenization_kimi_k3 import KimiK3Tokenizer
from ..parallel.memory import freeze_objects
from ..serving.engine import Engine
from ..serving.grammars import Grammars
from ..serving.requests import Requests
from ..serving.sampling import Sampling
from ..training.adapters import check_adapter, load_adapter
from .layout import EmptyModel, placement_of


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--adapter", metavar="FOLDER", help="a LoRA adapter")
    parser.add_argument("--draft", metavar="DRAFT", help="a DSpark draft, which gives the same reply sooner")
    layout = parser.add_mutually_exclusive_group()
    layout.add_argument(
        "--devices", type=int, metavar="N", help="that all work on each token; default: as `plan` advises"
    )
    layout.add_argument("--device-map", metavar="FILE", help="from `kimi-hf plan --json`, or auto")
    parser.add_argument(
        "--expert-offload",
        choices=("cpu", "disk"),
        help="where experts stay that do not fit the devices; default: host memory, and then the disk",
    )
    parser.add_argument("--expert-cache", metavar="SIZE", help="on each device; default: all that is spare")


def read_config(name: str) -> PreTrainedConfig:
    return model_class_of(name).config_class.from_pretrained(name)


def load_encoder(name: str, config: PreTrainedConfig) -> Any:
    """Gives the processor, or the tokenizer of a checkpoint that has none."""
    files = map(Source.of(name, {}).find, (IMAGE_PROCESSOR_NAME, PROCESSOR_NAME))
    sees = getattr(config, "vision_config", None) is not None and any(files)
    if config.get_text_config().model_type == "kimi_k3_text":
        return (KimiK3Processor if sees else KimiK3Tokenizer).from_pretrained(name)
    return (PROCESSOR_MAPPING[type(config)] if sees else AutoTokenizer).from_pretrained(name)


def _generation_settings(name: str) -> dict[str, Any]:
    """Reads generation_config.json.

    The release's config.json has `do_sample` and `top_k` too, but only as an old transformers' defaults.
    """
    file = Source.of(name, {}).find(GENERATION_CONFIG_NAME)
    return read_json_object(file) if file else {}


def effort_of(arguments: argparse.Namespace) -> str | None:
    """Gives `--thinking` as a request's `reasoning_effort`."""
    return "none" if arguments.thinking == "off" else arguments.thinking


def image_url(file: Path) -> str:
    """Gives a file's contents as a data URL, since a request cannot name a file."""
    return f"data:image/*;base64,{base64.b64encode(file.read_bytes()).decode()}"


def default_sampling(name: str) -> Sampling:
    return Sampling.of_checkpoint(_generation_settings(name))


def reply_ends(name: str, config: PreTrainedConfig, tokenizer: Any) -> list[int]:
    given = _generation_settings(name).get("eos_token_id", config.get_text_config().eos_token_id)
    ends = [*(given if isinstance(given, list) else [given]), tokenizer.eos_token_id]
    return [end for end in dict.fromkeys([*ends, tokenizer.get_added_vocab().get("[EOS]")]) if end is not None]


def checked_placement(arguments: argparse.Namespace, empty: EmptyModel | None = None) -> dict[str, Any]:
    """Finds the mistakes in the options of `add_model_options`, and gives `load_model`'s placement."""
    empty = empty or EmptyModel(arguments.model)
    if arguments.draft is not None:
        read_draft_config(arguments.draft)[1].check_target(empty.model.config)
    if arguments.adapter is not None:
        check_adapter(empty.model, arguments.adapter)
    return placement_of(arguments, empty)


def load_model(arguments: argparse.Namespace, placement: dict[str, Any], batched: bool = True) -> tuple[Any, Any]:
    """Gives the model, and its draft or None."""
    # First, so that the devices' memory is shared out with the draft already in it.
    device = torch.empty(0, device=torch.accelerator.current_accelerator(check_available=True) or "cpu").device
    draft = None if arguments.draft is None else load_draft(arguments.draft, device_map=device)
    offload = {"expert_offload": arguments.expert_offload, "expert_cache": arguments.expert_cache}
    model = model_class_of(arguments.model).from_pretrained(arguments.model, **placement, **offload)
    if arguments.adapter is not None:
        model = load_adapter(model, arguments.adapter)
    model.warm_up(draft, batched)
    freeze_objects()
    return model, draft


def open_requests(model: str, name: str, max_new_tokens: int, max_media: int) -> Requests:
    """Gives the object that checks and encodes a model's requests, without loading the weights."""
    encoder = load_encoder(model, config := read_config(model))
    tokenizer = getattr(encoder, "tokenizer", encoder)
    grammars = Grammars(tokenizer, config.get_text_config().vocab_size, reply_ends(model, config, tokenizer))
    return Requests(name, config, encoder, grammars, max_new_tokens, max_media, default_sampling(model))


def load_engine(
    arguments: argparse.Namespace, placement: dict[str, Any], requests: Requests, cache_size: int | None
) -> Engine:
    return Engine(*load_model(arguments, placement), requests.grammars, cache_size)
