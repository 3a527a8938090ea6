"""Taking tokens back out of KDA's part of a cache.

A recurrent state cannot be cropped, and K3's is 434 MB. So while a cache records, steps run on a passing copy of the
state and leave their inputs behind. `crop` then replays those of the tokens that stay.
"""

from typing import Any, NamedTuple

from torch import Tensor
from transformers import Cache
from transformers.cache_utils import LinearAttentionLayer

from ..ops.operators import Operators


class KdaInputs(NamedTuple):
    """The arguments of `kda_step`, but for the memory that it updates."""

    ops: Operators
    by_token: tuple[Tensor, ...]  # each [batch, ...], or [batch, tokens, ...] for a block
    weights: tuple[Tensor, ...]
    real: Tensor | None
    settings: tuple[float | None, float]

    @property
    def tokens(self) -> int:
        return 1 if self.by_token[0].dim() == 2 else self.by_token[0].shape[1]

    def first(self, tokens: int) -> "KdaInputs":
        if tokens >= self.tokens:
            return self
        real = None if self.real is None else self.real[:, :tokens]
        return self._replace(by_token=tuple(x[:, :tokens] for x in self.by_token), real=real)

    def run(self, window: Tensor, state: Tensor) -> Tensor:
        arguments: tuple[Any, ...] = (*self.by_token, *self.weights, window, state, self.real, *self.settings)
        return self.ops.kda_step(*arguments)


class ReplayingLayer(LinearAttentionLayer):
    """Takes over from a layer of transformers' own, which would keep a state for each token."""

    is_compileable = True  # the window and the state keep their shapes and addresses
    recorded: tuple[KdaInputs, ...]
    ahead: tuple[Tensor, Tensor] | None  # the window and the state after all that is recorded

    def __init__(self, layer: LinearAttentionLayer) -> None:
        self.__dict__.update(vars(layer))
        self._forget()

    def try_out(self, inputs: KdaInputs) -> Tensor:
        """The step's output. Its tokens count as cached, but enter the state only when `crop` keeps them."""
        memory = self.ahead or (self.conv_states[0].clone(), self.recurrent_states[0].clone())
        if self.recorded and not self.ahead:  # step follows step, as in an assistant model: now the copy is kept
            self.recorded[0].run(*memory)
            self.ahead = memory
        self.recorded = (*self.recorded, inputs)
        return inputs.run(*memory)

    def crop(self, tokens_to_remove: int) -> None:
        """Takes `-n` to remove `n` tokens. The rest are then there for good."""
        recorded = sum(inputs.tokens for inputs in self.recorded)
        if not -recorded <= tokens_to_remove <= 0:
            raise ValueError(
                f"KDA recorded {recorded} tokens, so `crop` takes {-recorded} to 0, not {tokens_to_remove}. It records "
                "steps of up to `recurrent_states_to_keep` + 1 tokens after the prompt, until the next `crop`"
            )
        kept = recorded + tokens_to_remove
        for inputs in self.recorded:
            if kept > 0:
                inputs.first(kept).run(self.conv_states[0], self.recurrent_states[0])
            kept -= inputs.tokens
        if tokens_to_remove:
            self.cumulative_length_linear.add_(tokens_to_remove)
        self._forget()

    def reset(self) -> None:
        self._forget()
        super().reset()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.crop(0)
        super().reorder_cache(beam_idx)

    def _forget(self) -> None:
        self.recorded, self.ahead = (), None


def start_recording(cache: Cache, tokens: int) -> None:
    """From now on, steps of one token and up to `tokens` more can be cropped."""
    cache.activate_past_recording(recurrent_states_to_keep=tokens)
    adopt_layers(cache)


def adopt_layers(cache: Cache) -> None:
    for index, layer in enumerate(cache.layers):
        if type(layer) is LinearAttentionLayer and layer.record_past:
            cache.layers[index] = ReplayingLayer(layer)


def settle(cache: Cache) -> None:
    """Keeps all that is recorded."""
    for layer in cache.layers:
        if isinstance(layer, ReplayingLayer):
            layer.crop(0)


def stop_recording(cache: Cache) -> None:
    settle(cache)
    for layer in cache.layers:
        if hasattr(layer, "record_past"):
            layer.record_past = False


def abandon_step(cache: Cache, past: int) -> None:
    """Goes back to the `past` tokens of the last `crop`, wherever among the layers the step since then broke off."""
    for layer in cache.layers:
        if isinstance(layer, ReplayingLayer):
            layer._forget()
            layer.cumulative_length_linear.fill_(past)
        else:
            layer.crop(past - int(layer.get_seq_length()))
