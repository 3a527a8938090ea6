"""What every family's decoder does: it checks its input, describes the tokens, and runs the layers."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.utils.output_capturing import OutputRecorder, capture_outputs, selected_hidden_states

from ..cache.interface import adopt, commit, length_on_host, room_after
from ..cache.paged_rows import RowStep
from ..cache.seen_tokens import remembering
from ..upstream.methods import Module, Stock
from ..upstream.torch_internals import local_part
from ..upstream.transformers_internals import has_eager_attention
from .documents import AttentionWeights, Documents, Step, describe_documents, describe_step
from .hooks import running_sum
from .moe import Router
from .norms import mixture
from .projections import ADAPTED, share_buffers
from .ranks import ALONE, TokenShares

MEDIA_ARGUMENTS = {"image": "pixel_values", "video": "pixel_values_videos", "audio": "input_features"}
_OFFSETS = ("cu_seq_lens", "cu_seq_lens_q", "cu_seq_lens_k")
# What transformers, PEFT and TRL pass along: the loss reads it, or it repeats what the other arguments say.
_READ_ELSEWHERE = {
    *(*_OFFSETS, "seq_idx", "max_length_q", "max_length_k", "cache_position", "token_type_ids", "mm_token_type_ids"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict", "logits_to_keep"),
    *("labels", "shift_labels", "num_items_in_batch", "ignore_index", "skip_logits", "margin"),
    *("assistant_masks", "special_tokens_mask", "offset_mapping", "length"),
    *("_call", "_remember"),  # from our `generate`, through a user's own loop or `forward`
}


def check_ids(input_ids: Tensor, vocab_size: int) -> None:
    if (outside := (input_ids < 0) | (input_ids >= vocab_size)).any():
        raise ValueError(f"`input_ids` has the id {int(input_ids[outside][0])}, outside the vocabulary of {vocab_size}")


def check_length(tokens: int, config: PreTrainedConfig) -> None:
    if tokens > config.max_position_embeddings:
        raise ValueError(f"The prompt has {tokens} tokens, and the model's context is {config.max_position_embeddings}")


def check_media_given(tokens: Tensor | None, model: PreTrainedModel, **given: Any) -> None:
    """Refuses placeholders without their media, since the model would read them as text.

    `given` has each kind's tensors, or None. `tokens` are ids or embeddings.
    """
    if tokens is None or tokens.is_meta or torch.compiler.is_compiling():
        return
    for kind, media in given.items():
        if media is not None or (placeholder := getattr(model.config, f"{kind}_token_id", None)) is None:
            continue
        if tokens.dim() < 3:
            found = tokens == placeholder
        elif placeholder < model.config.get_text_config().vocab_size:
            embedding = model.get_input_embeddings()(torch.tensor([placeholder], device=tokens.device))
            found = (tokens == embedding.to(tokens)).all(-1)
        else:
            continue
        if found.any():
            what = "sound" if kind == "audio" else kind
            raise ValueError(f"The prompt has {kind} placeholders, but no {what}s were passed")


def document_offsets(options: Mapping[str, Any]) -> Tensor | None:
    """Gives packed documents' offsets from a decoder's further arguments, and refuses any that nothing would read."""
    for name, value in options.items():
        if value is not None and name not in _READ_ELSEWHERE and not (name == "is_causal" and value):
            raise ValueError(f"The model does not implement the argument `{name}`")
    found = [options[name].flatten().long().cpu() for name in _OFFSETS if options.get(name) is not None]
    if (numbers := options.get("seq_idx")) is not None:
        starts = F.pad(numbers.cpu().diff() != 0, (1, 0), value=True).flatten()
        found.append(F.pad(starts.nonzero().flatten(), (0, 1), value=len(starts)))
    if any(not torch.equal(offsets.unique(), found[0].unique()) for offsets in found[1:]):
        raise ValueError("`cu_seq_lens_q`, `cu_seq_lens_k` and `seq_idx` must mark the same documents")
    return found[0] if found else None


def refuse_media(leftover: Mapping[str, Any]) -> None:
    """Refuses media among `leftover`, the arguments that a model does not name, where they would be ignored."""
    for kind, key in MEDIA_ARGUMENTS.items():
        if leftover.get(key) is not None:
            raise ValueError(
                f"This model takes no {kind} (`{key}`). "
                "If its checkpoint has a tower for that, load it with `AutoModelForImageTextToText`"
            )


States = tuple[Any, ...]  # the stream, its update or None, and any bank, each [batch, length, hidden]


@dataclass
class LayerPass:
    """One forward pass, from the embeddings to the last norm."""

    states: States
    layout: Documents | Step
    cache: Cache | None
    arguments: Mapping[str, Any] = field(default_factory=dict)  # further tensors for every layer, such as rotations
    wanted: Collection[int] = ()  # the layers before which a hidden state is read
    read: Callable[..., Tensor] | None = None  # from a layer's index, `kind` and the states
    kind: str | None = None

    def run(self, layers: Iterable[Callable[..., States]]) -> tuple[States, dict[int, Tensor]]:
        """Runs the layers, and gives the states after the last one and the hidden states that were wanted."""
        hidden = {}
        for index, layer in enumerate(layers):
            if index in self.wanted and self.read is not None:
                hidden[index] = self.read(index, self.kind, *self.states)
            if getattr(layer, "gradient_checkpointing", False):
                self.states = self.layout.shares.to_keep(*self.states)
            self.states = layer(*self.states, layout=self.layout, cache=self.cache, **self.arguments)
        return self.states, hidden


class Decoder(PreTrainedModel):
    """The forward pass of a text model that has `embed_tokens`, `layers` and `norm`. It goes first among the bases."""

    _can_record_outputs = {"router_logits": OutputRecorder(Router, index=0)}
    _offloaded: Sequence[Any] = ()  # the modules of experts that loading has offloaded
    _runner: Any = None  # made by the first `generate` on an accelerator
    _marks: Any = None  # what `weights_mark` keeps
    _peers: Any = None  # the ranks that run each pass together
    _adapters: Any = None  # keeps the ranks' adapters alike
    _leader: Any = None  # with `devices=`, the link to the other ranks
    _likeness: Any = None  # what the other ranks have been sent
    _ranks = ALONE  # the ranks that divide the sub-layers
    _shares_tokens = False  # whether each of them keeps a share of a prompt's tokens between the sub-layers

    @capture_outputs
    @remembering
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | int | Sequence[int] | None = None,
        past_key_values: Cache | None = None,
        hidden_states_kind: str | None = None,
        _on_hidden_states: Callable[[tuple[Tensor | None, ...]], object] | None = None,
        **kwargs: Any,
    ) -> MoeModelOutputWithPast:
        """A packed document starts where `position_ids` do not increase. `past_key_values` is another name for `cache`.

        `output_hidden_states` may list indices: `i` is the boundary before layer `i`, and those not listed are None.
        `hidden_states_kind` is "raw", the running sum, or "materialized", the mixture that the next norm reads. Without
        it they are raw, but for the last, which is the output.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of `input_ids` and `inputs_embeds`")
        attentions = self._wanted_attentions(kwargs.get("output_attentions"))
        if not torch.compiler.is_compiling():
            self._check_files()
        wanted = self._wanted_states(output_hidden_states, hidden_states_kind)
        given: Any = input_ids if inputs_embeds is None else inputs_embeds
        cu_seq_lens = document_offsets(kwargs)
        cache = past_key_values if cache is None else cache
        records = bool(kwargs.get("output_router_logits", getattr(self.config, "output_router_logits", False)))
        records |= attentions is not None
        layout, cache = self._describe(given, attention_mask, position_ids, cu_seq_lens, cache, use_cache, records)
        stream = self._embed(given, isinstance(layout, Step)) if inputs_embeds is None else given
        divided = self._shares_tokens and (isinstance(layout, Documents) or torch.is_grad_enabled())
        shares = TokenShares(self._ranks, (len(stream), stream.shape[1]) if divided else None)
        project = ADAPTED if self.training and isinstance(layout, Documents) else layout.project
        layout = replace(layout, shares=shares, project=project, attentions=attentions)

        last, kind = len(self.layers), hidden_states_kind
        arguments = self._layer_arguments(stream, position_ids, layout, cache)
        work = LayerPass(
            (layout.shares.share(stream), None), layout, cache, arguments, wanted, self._hidden_state, kind
        )
        with self._room_for(work):
            paged = isinstance(layout, Step) and layout.paged
            (stream, update, *bank), states = self._runner.run(work) if paged else work.run(self.layers)

        out = layout.shares.join(self.norm(stream, update, bank, *self._scorer(last)))
        if last in wanted:
            states[last] = self._hidden_state(last, kind, stream, update, *bank) if kind else out
        hidden_states = tuple(states.get(index) for index in range(last + 1)) if wanted else None
        if _on_hidden_states is not None and hidden_states:  # `generate` keeps only the output of a prompt's last chunk
            _on_hidden_states(hidden_states)
        weights = None if attentions is None else tuple(attentions.by_layer.values())
        return MoeModelOutputWithPast(
            last_hidden_state=out, cache=cache, hidden_states=hidden_states, attentions=weights
        )

    @Module.convert
    def _drop_graphs(self, stock: Stock, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Starts afresh after `.to`, or the runner would hold the old weights, and merged weights would lie apart."""
        before = [local_part(x).data_ptr() for x in self.parameters()]
        converted = stock(fn, recurse)
        if before != [local_part(x).data_ptr() for x in self.parameters()]:
            self._runner = self._marks = None
            share_buffers(self)
        return converted

    def _layer_arguments(
        self, stream: Tensor, position_ids: Tensor | None, layout: Documents | Step, cache: Cache | None
    ) -> dict[str, Any]:
        """Gives further tensors for every layer, such as rotations."""
        return {}

    def _scorer(self, index: int) -> tuple[Tensor, ...]:
        """Gives the weights of the attention residuals' mixture before layer `index`, or after the last."""
        return ()

    def _wanted_attentions(self, asked: bool | None) -> AttentionWeights | None:
        """Gives the table in which the MLA layers leave their weights, if those are asked for."""
        if not (self.config.output_attentions if asked is None else asked):
            return None
        if not has_eager_attention(self.config):
            raise ValueError(
                'Fused attention forms no weights. For `output_attentions`, load with `attn_implementation="eager"`, '
                'or call `model.set_attn_implementation("eager")`'
            )
        if self._ranks.size > 1 or not all(hasattr(layer, "self_attn") for layer in self.layers):
            raise ValueError("`output_attentions` is not available with tensor parallelism or pipeline stages")
        return AttentionWeights()

    def _wanted_states(self, selection: bool | int | Sequence[int] | None, kind: str | None) -> Sequence[int]:
        if kind not in (None, "raw", "materialized"):
            raise ValueError(f'`hidden_states_kind` is {kind!r}, and must be "raw" or "materialized"')
        selection = self.config.output_hidden_states if selection is None else selection
        count, indices = len(self.layers) + 1, selected_hidden_states(selection)
        if indices is None:
            return range(count if selection else 0)
        if not all(-count <= index < count for index in indices):
            raise ValueError(f"`output_hidden_states` is {indices}, but the model has the states 0 to {count - 1}")
        return [index % count for index in indices]

    def _hidden_state(
        self, index: int, kind: str | None, stream: Tensor, update: Tensor | None, *bank: Tensor
    ) -> Tensor:
        total = running_sum(stream, update)
        if kind != "materialized" or not bank:
            return total
        return mixture(total, bank, self._scorer(index), self.config.rms_norm_eps)

    def _check_ids(self, input_ids: Tensor, decoding: bool) -> None:
        # On an accelerator a bad id would end the process. Decoding steps go unchecked there, so that they never wait.
        if (input_ids.is_cpu or not decoding) and not torch.compiler.is_compiling() and not input_ids.is_meta:
            check_ids(input_ids, self.config.vocab_size)

    def _embed(self, input_ids: Any, decoding: bool = False) -> Tensor:
        self._check_ids(input_ids, decoding)
        return self.embed_tokens(input_ids)

    def _describe(
        self,
        x: Tensor,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        cu_seq_lens: Tensor | None,
        cache: Cache | None,
        use_cache: bool | None,
        records: bool,
    ) -> tuple[Documents | Step, Cache | None]:
        if x.dim() < 2:
            raise ValueError(f"The input must be [batch, tokens], not {list(x.shape)}")
        batch, length = x.shape[:2]
        if not batch or not length:
            raise ValueError("The input has no tokens")
        if isinstance(cache, RowStep):
            return replace(describe_step(None, batch, cache), real=cache.real, paged=True), cache
        checkpointing = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        if attention_mask is not None:
            past = 0 if cache is None or checkpointing else length_on_host(adopt(cache, self.config))
            if past is not None and attention_mask.dim() == 2 and attention_mask.shape[1] > past + length:
                raise ValueError(f"`attention_mask` is {attention_mask.shape[1]} wide, for {past + length} tokens")
        if cache is None or checkpointing:
            documents = describe_documents(batch, length, 0, attention_mask, position_ids, cu_seq_lens)
            wanted = self.config.use_cache and not self.training if use_cache is None else use_cache
            possible = not checkpointing and not documents.packed
            return documents, adopt(DynamicCache(), self.config) if wanted and possible else None

        adopt(cache, self.config)
        # transformers collects the routers' logits with hooks, which a graph would pass by.
        if not torch.compiler.is_compiling() and self._runner and self._runner.admit(cache, batch, length, records):
            return replace(describe_step(attention_mask, batch, cache, length), paged=True), cache
        if length == 1 or length <= 1 + cache.get_recurrent_states_to_keep():
            return describe_step(attention_mask, batch, cache, length), cache
        commit(cache)
        past = int(cache.get_seq_length())
        documents = describe_documents(batch, length, past, attention_mask, position_ids, cu_seq_lens)
        if documents.packed:
            raise ValueError("A cache holds one document per row, but `position_ids` or `cu_seq_lens` mark several")
        room_after(cache, documents.seen.length)
        return documents, cache
