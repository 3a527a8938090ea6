"""Trains a DSpark draft for a K3 model, which stays frozen.

    python examples/train_draft.py MODEL OUT --data chats.jsonl
    python examples/train_draft.py demo OUT --layers 1 --learning-rate 3e-3

The draft learns the model's own next-token distributions along the assistant's messages. It does best on messages that
the model itself wrote. `demo` stands for the toy model, with conversations about freshly drawn pictures.
"""

import argparse
import math
import random
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from train_demo import ANSWERS, conversation, optimise
from transformers import AutoProcessor, AutoTokenizer

from kimi_hf import (
    ConversationCollator,
    DSparkDraftConfig,
    DSparkDraftModel,
    K3DSparkConfig,
    K3DSparkModel,
    empty_model,
    load_draft,
    read_conversations,
    toy,
)

ROW_DECAY = 4  # a block's later rows count less: they only matter if the earlier ones were right


def new_draft(target_config, arguments: argparse.Namespace) -> DSparkDraftModel | K3DSparkModel:
    """Makes an untrained draft with the proportions and the config keys of the published drafts."""
    target = target_config.get_text_config()
    depth, heads = target.num_hidden_layers, min(64, target.num_attention_heads)
    read = sorted(arguments.target_layers or {round(i * max(depth - 2, 0) / 4) for i in range(5)})
    shared = {
        "vocab_size": target.vocab_size,
        "hidden_size": target.hidden_size,
        "intermediate_size": 2 * target.hidden_size,
        "num_hidden_layers": arguments.layers,
        "num_attention_heads": heads,
        "rms_norm_eps": target.rms_norm_eps,
        "max_position_embeddings": target.max_position_embeddings,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0},
        "block_size": arguments.block_size,
        "target_rotated": target.quarot,
    }
    drafting = {
        "target_layer_ids": read,
        "mask_token_id": target.vocab_size - 3,  # a reserved token, which no text has
        "markov_rank": min(256, target.hidden_size // 8),
    }
    if arguments.attention == "gqa":
        sizes = {"num_key_value_heads": heads // math.gcd(heads, 4), "head_dim": min(64, target.v_head_dim)}
        return DSparkDraftModel(DSparkDraftConfig(**shared, **sizes, num_target_layers=depth, dflash_config=drafting))
    sizes = {
        key: getattr(target, key) for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    }
    sizes |= {"q_lora_rank": target.q_lora_rank or target.hidden_size, "target_hidden_size": target.hidden_size}
    counts = {"num_target_layers": len(read), "target_num_hidden_layers": depth}
    return K3DSparkModel(K3DSparkConfig(**shared, **drafting, **sizes, **counts))


def block_mask(starts: Tensor, length: int, size: int, causal: bool) -> Tensor:
    """Gives a mask by which each block sees the context before its start, and itself.

    Its shape is [batch, blocks * size, length + blocks * size].
    """
    context = torch.arange(length, device=starts.device) < starts.repeat_interleave(size, 1).unsqueeze(-1)
    block = torch.arange(context.shape[1], device=starts.device) // size
    own = block[:, None] == block
    return torch.cat([context, (own.tril() if causal else own).expand(len(starts), -1, -1)], -1)


def draft_loss(
    target: nn.Module, draft: DSparkDraftModel | K3DSparkModel, batch: dict[str, Tensor], blocks: int
) -> Tensor:
    """Gives the cross-entropy to the target, over `blocks` blocks a row that start at random assistant tokens."""
    config, device, size = draft.config, draft.device, draft.config.tokens_per_block
    ids, written = batch["input_ids"].to(device), batch.pop("labels").to(device) >= 0
    counts = F.pad(written[:, 1:] & written[:, :-1], (0, size))  # true where the assistant also wrote the next token
    starts = (
        (torch.rand(counts.shape, device=device) + counts)[:, : ids.shape[1]].topk(min(blocks, ids.shape[1])).indices
    )
    places = (starts.unsqueeze(-1) + torch.arange(size, device=device)).flatten(1)  # [batch, blocks * size]
    weights = counts.gather(1, places).unflatten(1, (-1, size)).cumprod(-1)
    weights = (weights * (-torch.arange(size, device=device) / ROW_DECAY).exp()).flatten(1)
    places = places.clamp_max(ids.shape[1] - 1)
    previous = ids.gather(1, places)

    with torch.no_grad():
        columns, where = places.unique(return_inverse=True)
        inputs = {name: x.to(target.device) for name, x in batch.items()}
        out = target(**inputs, **config.target_arguments, logits_to_keep=columns.cpu(), use_cache=False)
        states = torch.cat([x.to(device, draft.dtype) for x in out.hidden_states if x is not None], -1)
        wanted = out.logits.to(device)[torch.arange(len(ids), device=device)[:, None], where].float()
        tokens = previous.masked_fill(
            torch.arange(places.shape[1], device=device) % size > 0, config.setting("mask_token_id")
        )
        embeds = target.get_input_embeddings()(tokens.to(target.device)).to(states)

    mask = block_mask(starts, ids.shape[1], size, config.is_causal_in(0))
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
        hidden = draft(states, embeds, position_ids=places, attention_mask=mask)
    logits = draft.block_logits(hidden, target).float()
    if draft.markov_head is not None:
        logits = logits + draft.markov_head(previous)
    if draft.d2t is not None:
        wanted = wanted[..., draft.target_ids]
    losses = F.cross_entropy(logits.flatten(0, 1), wanted.softmax(-1).flatten(0, 1), reduction="none")
    return losses @ weights.flatten() / weights.sum().clamp_min(1)


def demo_record(rng: random.Random) -> dict:
    picture = toy.draw_picture(rng)
    messages = conversation(rng.choice(list(ANSWERS)), picture.colour, picture.shape)
    messages[0]["content"][0]["image"] = picture.image
    return {"messages": messages, "chat_template_kwargs": {"thinking": rng.random() < 0.5}}


def batches(path: str, config, arguments: argparse.Namespace) -> Callable[[], dict[str, Tensor]]:
    encoder = AutoProcessor if getattr(config, "vision_config", None) else AutoTokenizer
    collate = ConversationCollator(encoder.from_pretrained(path), max_length=arguments.max_length, skip_logits=False)
    rng, count = random.Random(arguments.seed), arguments.batch_size
    if arguments.data is None:
        return lambda: collate([demo_record(rng) for _ in range(count)])
    records = read_conversations(arguments.data, collate, ignore_columns=arguments.ignore_columns)
    return lambda: collate(rng.choices(records, k=count))


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder, a Hub name, or `demo`")
    parser.add_argument("out", type=Path, help="a new folder for the draft")
    parser.add_argument("--data", type=Path, help="conversations, as for fine-tuning")
    parser.add_argument("--ignore_columns", nargs="+", default=[], metavar="KEY", help="as for fine-tuning")
    parser.add_argument("--start-from", help="a draft to tune, in place of a new one; it keeps its sizes")
    parser.add_argument("--attention", choices=("mla", "gqa"), default="mla")
    parser.add_argument("--layers", type=int, default=5)
    parser.add_argument("--block-size", type=int, default=7)
    parser.add_argument("--target-layers", type=int, nargs="+", help="counted from 0; default: five, evenly spaced")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--blocks", type=int, default=32, help="trained in each conversation")
    parser.add_argument("--max-length", type=int, default=4096)
    parser.add_argument("--learning-rate", type=float, default=6e-4)
    parser.add_argument("--device", help="of the draft; default: that of the model's embeddings")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)
    if arguments.data is None and arguments.model != "demo":
        parser.error("--data is needed")
    if arguments.out.exists() and any(arguments.out.iterdir()):
        parser.error(f"{arguments.out} is not empty")
    return arguments


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    torch.manual_seed(arguments.seed)
    path = str(toy.MODEL_FOLDER) if arguments.model == "demo" else arguments.model
    shell = empty_model(path)  # a bad record or a draft that does not fit is named before the weights are read
    next_batch = batches(path, shell.config, arguments)
    draft = load_draft(arguments.start_from) if arguments.start_from else new_draft(shell.config, arguments)
    draft.config.check_target(shell.config)
    if draft.config.first_row:
        raise SystemExit("This script trains drafts whose first row guesses too: `sample_from_anchor` must be true")

    dtype = "auto" if torch.accelerator.is_available() else torch.float32
    target = type(shell).from_pretrained(path, device_map="auto", dtype=dtype).requires_grad_(False)
    draft.to(arguments.device or target.device, torch.float32).train()

    def loss() -> Tensor:
        return draft_loss(target, draft, next_batch(), arguments.blocks)

    optimise("draft", draft.parameters(), loss, arguments.steps, arguments.learning_rate)
    draft.to(torch.bfloat16).save_pretrained(arguments.out)


if __name__ == "__main__":
    main()
