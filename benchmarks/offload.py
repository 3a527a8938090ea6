"""The slice from a checkpoint on disk, with room for half of its experts, through `from_pretrained` and `generate`."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from kimi_hf.experts.routed_experts import routed_experts
from kimi_hf.experts.spec import expert_bytes

from .measuring import Ceilings, Row, device, median_error, release_memory
from .replies import Reply, torch_path
from .slice_model import build_slice, decode_bytes

_WARM_UP = 12  # tokens


@contextmanager
def saved_slice(build) -> Iterator[tuple[object, str]]:
    with tempfile.TemporaryDirectory() as folder:
        (model := build()).save_pretrained(folder)
        yield model, folder


def _decode(model, ids: Tensor, context: int) -> tuple[float, float, Tensor]:
    """Decodes the tokens of `ids`. It gives milliseconds a token, the share of cold choices, and the last logits."""
    logits = []
    with model.get_output_embeddings().register_forward_hook(lambda _, __, out: logits.append(out[0, -1])):
        reply = Reply(model, ids, context)
    timed = reply.tokens // 2 - 1  # until then, the hot experts are still being found
    return *reply.mean_step(timed), torch.stack(logits[-timed:]).cpu()


def measure(ceilings: Ceilings, build=build_slice, context: int = 1024, tokens: int = 256) -> Iterator[Row]:
    with saved_slice(build) as (resident, folder):
        config, modules = resident.config, routed_experts(resident).values()
        experts = sum(expert_bytes(module.stacks) * module.num_experts for module in modules)
        room = sum(x.nbytes for x in resident.state_dict().values()) - experts // 2
        max_memory = {"cpu": room} if device().type == "cpu" else {device().index: room, "cpu": "32GiB"}
        model = AutoModelForCausalLM.from_pretrained(folder, device_map="auto", max_memory=max_memory)
        model.generation_config.eos_token_id = None  # a random token may be that one
        chosen = experts * config.num_experts_per_token / config.num_experts

        for name, length in (("a short prompt", 8), (f"a prompt of {context:,} tokens", context)):
            ids = torch.randint(config.vocab_size, (1, length + tokens), device=device())
            _decode(model, ids[:, : length + _WARM_UP].flip(1), length)  # for Triton's compilation
            step, missed, logits = _decode(model, ids, length)
            cold = chosen * min(missed, 0.5)
            floor = ceilings.memory_floor(decode_bytes(resident, 1, length, config.num_experts_per_token) - cold, cold)
            row = Row(f"Room for half of the experts, after {name}", step, floor=floor, limit=1.5 * floor)
            row.target, row.details = "1.5 x floor", {"share of cold choices": missed}
            references = []
            for dtype in (torch.float32, torch.bfloat16):
                with torch_path(resident, dtype):
                    references.append(
                        resident(ids[:, :-1], use_cache=False, logits_to_keep=len(logits)).logits[0].cpu()
                    )
            row.error, row.torch_error = (median_error(x, references[0]) for x in (logits, references[1]))
            yield row
        del model
        release_memory()
