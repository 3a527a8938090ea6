"""Trains the toy K3 that `kimi-hf demo` runs, from nothing, on a CPU.

    python examples/train_demo.py src/kimi_hf/demo/model

The vision side first learns to classify pictures. The language model then learns to talk about its features.
Last, the experts are rounded to MXFP4, and the rest of the model is tuned around them.
"""

import argparse
import base64
import json
import random
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from kimi_hf import (
    KimiK3Config,
    KimiK3ForConditionalGeneration,
    KimiK3ImageProcessor,
    KimiK3Processor,
    KimiK3Tokenizer,
    pack_experts,
    toy,
)

REASONING = "I see a {colour} {shape}."
ANSWERS = {
    "What is in the picture?": "A {colour} {shape}.",
    "What is this?": "A {colour} {shape}.",
    "Describe the image.": "A {colour} {shape}.",
    "What colour is the shape?": "It is {colour}.",
    "What color is it?": "It is {colour}.",
    "What colour is it?": "It is {colour}.",
    "What shape is it?": "It is a {shape}.",
    "Which shape is in the picture?": "It is a {shape}.",
}
WIDTH = 128


def conversation(question: str, colour: str, shape: str) -> list[dict]:
    blank = Image.new("RGB", (toy.SIZE, toy.SIZE))  # all pictures are one size, so all give the same tokens
    reasoning, answer = (text.format(colour=colour, shape=shape) for text in (REASONING, ANSWERS[question]))
    return [
        {"role": "user", "content": [{"type": "image", "image": blank}, {"type": "text", "text": question}]},
        {"role": "assistant", "reasoning_content": reasoning, "content": answer},
    ]


def make_processor(folder: Path) -> KimiK3Processor:
    """Makes a processor whose tokens are the bytes, then the conversations' words and the prefixes that merges need."""

    def tokenizer(pieces: list[bytes]) -> KimiK3Tokenizer:
        path = folder / "tiktoken.model"
        path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(pieces)))
        return KimiK3Tokenizer(vocab_file=str(path))

    single_bytes = [bytes([byte]) for byte in range(256)]
    chats = [
        conversation(question, colour, shape) for question in ANSWERS for colour in toy.COLOURS for shape in toy.SHAPES
    ]
    text = "\n".join(tokenizer(single_bytes).apply_chat_template(chats, tokenize=False))
    words = set(re.findall(rb"[ _]?[A-Za-z]+", re.sub(r"<\|.*?\|>", "\n", text).encode()))
    prefixes = {word[:end] for word in words for end in range(2, len(word) + 1)}
    return KimiK3Processor(
        KimiK3ImageProcessor(), tokenizer(single_bytes + sorted(prefixes, key=lambda p: (len(p), p)))
    )


def make_config(tokenizer: KimiK3Tokenizer, **text_settings: object) -> KimiK3Config:
    """Gives a small config of K3's architecture, with every switch as in the release."""
    ids = {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.convert_tokens_to_ids("<|end_of_msg|>"),
        "pad_token_id": tokenizer.pad_token_id,
    }
    kda = {"kda_layers": [1, 2, 3], "full_attn_layers": [4], "num_heads": 3, "head_dim": 32}
    kda |= {"short_conv_kernel_size": 4, "gate_lower_bound": -5.0, "use_full_rank_gate": True}
    text = {"vocab_size": len(tokenizer), "hidden_size": WIDTH, "intermediate_size": 192, "num_hidden_layers": 4}
    text |= {"attn_res_block_size": 2, "linear_attn_config": kda, "initializer_range": 0.05}
    text |= {"hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
    text |= {"num_attention_heads": 3, "q_lora_rank": 48, "kv_lora_rank": 32, "mla_use_output_gate": True}
    text |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
    text |= {"num_experts": 8, "num_experts_per_token": 2, "num_shared_experts": 1, "first_k_dense_replace": 1}
    text |= {"moe_intermediate_size": 64, "routed_expert_hidden_size": 64, "latent_moe_use_norm": True}
    vision = {"vt_hidden_size": 64, "vt_intermediate_size": 192, "vt_num_attention_heads": 4, "vt_num_hidden_layers": 3}
    vision |= {"init_pos_emb_height": 4, "init_pos_emb_width": 4}
    placeholder = tokenizer.convert_tokens_to_ids("<|media_pad|>")
    return KimiK3Config(
        text_config=text | ids | text_settings, vision_config=vision, media_placeholder_token_id=placeholder, **ids
    )


def optimise(name: str, parameters: Iterable[Tensor], loss: Callable[[], Tensor], steps: int, rate: float) -> None:
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trainable, rate, weight_decay=0.01, fused=True)
    rising = 0.2 if steps == 10 else 0.1  # torch divides by zero if the rise takes exactly one step
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps, pct_start=rising)
    skipped = 0
    for step in range(1, steps + 1):
        optimiser.zero_grad()
        (value := loss()).backward()
        if not nn.utils.clip_grad_norm_(trainable, 1.0).isfinite():
            optimiser.zero_grad()  # so that the step changes nothing
            if (skipped := skipped + 1) > steps // 100 + 1:
                raise SystemExit(f"{name} {step}/{steps}: the gradients keep being NaN or infinite")
        optimiser.step()
        schedule.step()
        if step % max(1, steps // 10) == 0:
            print(f"{name} {step}/{steps}: loss {value.item():.4f}", flush=True)


def train_vision(model: nn.Module, processor: KimiK3Processor, rng: random.Random, steps: int) -> None:
    classifier = nn.Linear(WIDTH, len(toy.COLOURS) + len(toy.SHAPES))

    def loss() -> Tensor:
        pictures = [toy.draw_picture(rng) for _ in range(64)]
        inputs = processor.image_processor([picture.image for picture in pictures], return_tensors="pt")
        features = torch.stack(model.get_image_features(**inputs).pooler_output).mean(1)
        colour_logits, shape_logits = classifier(features).split([len(toy.COLOURS), len(toy.SHAPES)], -1)
        colours = torch.tensor([list(toy.COLOURS).index(picture.colour) for picture in pictures])
        shapes = torch.tensor([toy.SHAPES.index(picture.shape) for picture in pictures])
        return F.cross_entropy(colour_logits, colours) + F.cross_entropy(shape_logits, shapes)

    parts = nn.ModuleList([model.vision_tower, model.mm_projector, classifier])
    optimise("vision", parts.parameters(), loss, steps, 2e-3)
    parts.requires_grad_(False)


def train_language(model: nn.Module, processor: KimiK3Processor, rng: random.Random, steps: int, rate: float) -> None:
    @cache
    def encode(question: str, colour: str, shape: str, thinking: bool) -> tuple[Tensor, Tensor]:
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "return_assistant_tokens_mask": True}
        encoded = processor.apply_chat_template(conversation(question, colour, shape), thinking=thinking, **options)
        return encoded["input_ids"][0], encoded["input_ids"][0].masked_fill(encoded["assistant_masks"][0] == 0, -100)

    def loss() -> Tensor:
        pictures, thinking = [toy.draw_picture(rng) for _ in range(16)], rng.random() < 0.5
        ids, labels = zip(
            *(encode(rng.choice(list(ANSWERS)), *picture[1:], thinking) for picture in pictures), strict=True
        )
        images = processor.image_processor([picture.image for picture in pictures], return_tensors="pt")
        # Padding on the right needs no mask in a causal model.
        return model(pad_sequence(list(ids), True), labels=pad_sequence(list(labels), True, -100), **images).loss

    optimise("language", model.language_model.parameters(), loss, steps, rate)


def save_without_code(
    model: KimiK3ForConditionalGeneration, processor: KimiK3Processor, scratch: Path, out: Path
) -> None:
    """Saves the toy without a copy of the package's code, since it ships inside the package."""
    ids = {name: getattr(model.config, name) for name in ("eos_token_id", "pad_token_id")}
    model.generation_config = GenerationConfig(**ids)
    model.to(torch.bfloat16).save_pretrained(scratch)
    processor.save_pretrained(scratch)
    out.mkdir(parents=True, exist_ok=True)
    for name in ("model.safetensors", "tiktoken.model"):
        shutil.copyfile(scratch / name, out / name)
    for path in {*scratch.glob("*.json")} - {scratch / "kimi_hf_origin.json"}:
        settings = {key: value for key, value in json.loads(path.read_text()).items() if key != "auto_map"}
        (out / path.name).write_text(json.dumps(settings, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder to write")
    parser.add_argument("--vision-steps", type=int, default=2500)
    parser.add_argument("--language-steps", type=int, default=1200)
    arguments = parser.parse_args()

    rng = random.Random(0)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        processor = make_processor(Path(scratch))
        model = KimiK3ForConditionalGeneration(make_config(processor.tokenizer)).train()
        train_vision(model, processor, rng, arguments.vision_steps)
        train_language(model, processor, rng, arguments.language_steps, 2e-3)
        pack_experts(model)
        train_language(model, processor, rng, max(2, arguments.language_steps // 10), 1e-4)
        save_without_code(model, processor, Path(scratch), arguments.out)


if __name__ == "__main__":
    main()
