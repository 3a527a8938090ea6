"""A LoRA step on the slice: on the kernels, with offloaded experts, and on the torch path with bfloat16 experts."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM

import kimi_hf
from kimi_hf.layers.ranks import local

from .measuring import Ceilings, Row, device, error, kernel_times, milliseconds, peak_gigabytes, release_memory
from .offload import saved_slice
from .replies import torch_path
from .slice_model import VOCABULARY, build_slice

TOKENS, CHECKED_TOKENS, RANK = 8192, 512, 16


class _Trainer:
    """Adapts every linear layer and routed expert, and steps as transformers' Trainer does with `bf16=True`."""

    def __init__(self, model) -> None:
        config = kimi_hf.prepare_lora(model, LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"))
        self.base, self.model = model, get_peft_model(model, config).train()
        self.model.activation_checkpointing_enable()
        self.adapters = [weight for weight in self.model.parameters() if weight.requires_grad]
        for name, weight in self.model.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(std=1e-3)  # or the other half of each adapter would have no gradient to check
        self.optimizer = torch.optim.AdamW(self.adapters, lr=1e-6, fused=True)

    def _loss(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, labels=tokens, skip_logits=True).loss

    def step(self, tokens: Tensor) -> None:
        self.optimizer.zero_grad(set_to_none=False)  # so that gradients count as the adapters' own state
        _backward(partial(self._loss, tokens))
        self.optimizer.step()

    def check(self, row: Row, tokens: Tensor) -> Row:
        return check_gradients(row, self.base, self.adapters, partial(self._loss, tokens[:, :CHECKED_TOKENS]))


@torch.enable_grad()
def _backward(loss: Callable[[], Tensor], autocast: bool = True) -> None:
    with torch.autocast(device().type, torch.bfloat16, enabled=autocast):
        value = loss()
    value.backward()


def check_gradients(row: Row, model, adapters: list[Tensor], loss: Callable[[], Tensor]) -> Row:
    """Compares the gradient of the median adapter tensor, because routing flips on near ties."""

    def gradients(autocast: bool) -> list[Tensor]:
        for weight in adapters:
            weight.grad = None
        _backward(loss, autocast)
        return [local(weight.grad) for weight in adapters]

    with torch_path(model, torch.float32):
        exact = gradients(autocast=False)

    def median_error() -> float:
        return float(torch.tensor([error(*pair) for pair in zip(gradients(True), exact, strict=True)]).median())

    with torch_path(model, torch.bfloat16):
        row.torch_error = median_error()
    row.error = median_error()
    return row


def _prefill(model, tokens: Tensor) -> float:
    return milliseconds([lambda: model(tokens, logits_to_keep=1)], 3)


def _on_kernels(tokens: Tensor) -> Iterator[Row]:
    model = build_slice()
    prefill, trainer = _prefill(model, tokens), _Trainer(model)
    time = milliseconds([lambda: trainer.step(tokens)], 3)
    row = Row("LoRA step, 8,192 tokens", time, limit=4 * prefill, target="4 x our prefill")
    row.details = {"prefill": prefill, "kernels": kernel_times(lambda: trainer.step(tokens))}
    peak = peak_gigabytes(lambda: trainer.step(tokens))
    yield trainer.check(row, tokens)
    yield Row("Its peak beyond weights and adapter state", peak, "GB", limit=12, target="12 GB")


def _offloaded(tokens: Tensor) -> Iterator[Row]:
    with saved_slice(build_slice) as saved:
        options = {"device_map": device(), "expert_offload": "cpu", "expert_cache": 0}
        model = AutoModelForCausalLM.from_pretrained(saved[1], **options)
    del saved
    yield Row("Prefill, experts on the host", _prefill(model, tokens))
    trainer = _Trainer(model)
    yield trainer.check(Row("LoRA step, experts on the host", milliseconds([lambda: trainer.step(tokens)], 1)), tokens)


def _on_torch(tokens: Tensor) -> Iterator[Row]:
    model = build_slice()
    kimi_hf.expand_experts(model)
    model.use_kernels = False
    trainer = _Trainer(model)
    yield Row("LoRA step, torch path, bfloat16 experts", milliseconds([lambda: trainer.step(tokens)], 1))
    yield Row("Its peak beyond weights and adapter state", peak_gigabytes(lambda: trainer.step(tokens)), "GB")


def measure(ceilings: Ceilings) -> Iterator[Row]:
    tokens = torch.randint(VOCABULARY, (1, TOKENS), device=device())
    for rows in (_on_kernels, _offloaded, _on_torch):
        yield from rows(tokens)
        release_memory()
