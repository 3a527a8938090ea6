"""Stream a reply from a checkpoint. The reasoning goes to standard error, and the answer to standard output."""

import argparse
import sys
from pathlib import Path
from typing import Any

from ..models.kimi_k3.checkpoint_kimi_k3 import model_class_of
from ..models.kimi_k3.processing_kimi_k3 import KimiK3Processor
from ..models.kimi_k3.segments_kimi_k3 import END_OF_MESSAGE
from ..models.kimi_k3.tokenization_kimi_k3 import KimiK3Tokenizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hub name")
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help="a path or a URL; may be repeated")
    parser.add_argument("--max-new-tokens", type=int, default=4096, metavar="N", help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    parser.add_argument("--thinking", choices=("off", "low", "high", "max"), default="max", help="default: %(default)s")


class _Printer:
    def __init__(self) -> None:
        self.channel: str | None = None

    def __call__(self, channel: str | None, text: str = "") -> None:
        if self.channel not in (None, channel):
            self._write("\n")
        self.channel = channel
        self._write(text)

    def _write(self, text: str) -> None:
        print(text, end="", flush=True, file=sys.stderr if self.channel == "reasoning" else sys.stdout)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.prompt.strip() and not arguments.image:
        raise ValueError("The prompt is empty")
    if arguments.max_new_tokens < 1 or arguments.temperature < 0:
        raise ValueError("--max-new-tokens must be positive, and --temperature must not be negative")
    if arguments.model.startswith((".", "/")) and not Path(arguments.model).is_dir():
        raise FileNotFoundError(f"{arguments.model} is not a folder")

    # Everything that can be wrong with the request is found before the weights are read.
    model_class = model_class_of(arguments.model)
    config = model_class.config_class.from_pretrained(arguments.model)
    if arguments.image and getattr(config, "vision_config", None) is None:
        raise ValueError(f"{arguments.model} has no vision tower, and cannot take images")
    encoder: Any = (KimiK3Processor if arguments.image else KimiK3Tokenizer).from_pretrained(arguments.model)
    tokenizer = encoder.tokenizer if arguments.image else encoder
    content = [
        *({"type": "image", "image": image} for image in arguments.image),
        {"type": "text", "text": arguments.prompt},
    ]
    thinking = {"thinking": False} if arguments.thinking == "off" else {"thinking_effort": arguments.thinking}
    inputs = encoder.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=True, return_dict=True, return_tensors="pt", **thinking
    )

    model = model_class.from_pretrained(arguments.model, config=config, device_map="auto")
    sampling = (
        {"do_sample": True, "temperature": arguments.temperature} if arguments.temperature else {"do_sample": False}
    )
    stop, printer = tokenizer.convert_tokens_to_ids(END_OF_MESSAGE), _Printer()
    tokens = model.generate(
        **inputs.to(model.device),
        **sampling,
        max_new_tokens=arguments.max_new_tokens,
        max_length=None,
        eos_token_id=stop,
        pad_token_id=tokenizer.pad_token_id,
        streamer=tokenizer.reply_streamer(printer),
    )
    printer(None)
    if tokens[0, -1] != stop:
        print(f"kimi-hf: the reply was cut at {arguments.max_new_tokens} tokens; see --max-new-tokens", file=sys.stderr)
