"""Taking tokens back out of KDA's part of a cache.

A recurrent state cannot be cropped, and K3's is 434 MB. So while a cache records, steps run on a passing copy of the
state and leave their inputs behind. `crop` then replays those of the tokens that stay. To go back
further, it keeps snapshots in host memory.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from ..ops.dispatch import Operators

_MOST_SNAPSHOTS = 8


class KdaInputs(NamedTuple):
    """The arguments of `kda_step`, but for the window and the state."""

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

    def run(self, window: Tensor, state: Tensor, slots: Tensor | None = None) -> Tensor:
        arguments: tuple[Any, ...] = (*self.by_token, *self.weights, window, state, self.real, *self.settings, slots)
        return self.ops.kda_step(*arguments)


class ReplayingLayer(LinearAttentionLayer):
    """Takes over from a layer of transformers' own, which would keep a state for each token."""

    is_compileable = True  # the window and the state keep their shapes and addresses
    cumulative_length_linear: Tensor
    recorded: tuple[KdaInputs, ...]
    ahead: tuple[Tensor, Tensor] | None  # the window and the state after all that is recorded
    snapshots: Mapping[int, tuple[Tensor, Tensor]] = {}  # the window and the state after so many tokens; never changed
    due: Mapping[int, int] = {}

    def __init__(self, layer: LinearAttentionLayer) -> None:
        self.__dict__.update(vars(layer))
        self._forget()

    def lazy_initialization(self, window: Tensor, *others: Any, **named: Any) -> None:
        """Puts the count on the device. transformers would copy it from the host, and so wait in every layer."""
        if window is not None and self.cumulative_length_linear.is_cpu and not window.is_cpu:
            count = self.cumulative_length_linear
            self.cumulative_length_linear = window.new_full(count.shape, int(count), dtype=count.dtype)
        super().lazy_initialization(window, *others, **named)

    def speculative_step(self, inputs: KdaInputs) -> Tensor:
        """Gives the step's output. Its tokens count as cached, but enter the state only when `crop` keeps them."""
        copies = self.ahead or (self.conv_states[0].clone(), self.recurrent_states[0].clone())
        if self.recorded and not self.ahead:  # step follows step, as in an assistant model: now the copy is kept
            self.recorded[0].run(*copies)
            self.ahead = copies
        self.recorded += (inputs,)
        return inputs.run(*copies)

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

    def hold(self, window: Tensor, state: Tensor, tokens: int) -> None:
        """Takes copies of the window and the state after so many tokens."""
        if not self.is_recurrent_states_initialized[0]:
            self.lazy_initialization(window, state)
        self.conv_states[0].copy_(window)
        self.recurrent_states[0].copy_(state)
        self.cumulative_length_linear.fill_(tokens)
        self.has_previous_state[0] = True

    def snapshot(self, tokens: int, tensors: Sequence[Tensor]) -> None:
        """Keeps the state after so many tokens.

        The first one stays, since other conversations may start alike. Of the others, the latest do.
        """
        window, state = (x.to("cpu", copy=True) for x in tensors)
        first, *others = sorted({**self.snapshots, tokens: (window, state)}.items(), key=lambda item: item[0])
        self.snapshots = dict([first, *others[1 - _MOST_SNAPSHOTS :]])

    def restore(self, tokens: int) -> None:
        self.abandon(tokens)
        for held, kept in zip((self.conv_states, self.recurrent_states), self.snapshots[tokens], strict=True):
            held[0].copy_(kept)
        self.snapshots = {length: kept for length, kept in self.snapshots.items() if length <= tokens}

    def reset(self) -> None:
        self._forget()
        self.snapshots = {}
        super().reset()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.crop(0)
        self.snapshots = {}
        window, state = self.conv_states[0], self.recurrent_states[0]
        super().reorder_cache(beam_idx)
        if state is not None and len(state) == len(beam_idx):  # a compiled step holds their addresses
            self.conv_states[0] = window.copy_(self.conv_states[0])
            self.recurrent_states[0] = state.copy_(self.recurrent_states[0])

    def abandon(self, past: int) -> None:
        """Drops what is recorded, whole or not. `past` tokens are in the state."""
        self._forget()
        self.cumulative_length_linear.fill_(past)

    def _forget(self) -> None:
        self.recorded, self.ahead = (), None
