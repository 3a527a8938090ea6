"""Where `generate` needs to know about this model."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, GenerationConfig, GenerationMixin, PreTrainedTokenizerBase
from transformers.generation.configuration_utils import GenerationMode
from transformers.generation.logits_process import UnbatchedClassifierFreeGuidanceLogitsProcessor
from transformers.generation.streamers import BaseStreamer

from ..cache.interface import cached_tokens, is_recording
from ..cache.seen_tokens import generate_from_cache
from ..cache.weight_marks import Mark, weights_mark
from ..experts.memory_budget import reporting_host_faults
from ..layers.decoder import check_length, check_media_given
from ..layers.documents import check_mask, check_mask_values
from ..parallel.memory import advising_on_memory
from ..parallel.mirrored_model import needs_mirroring
from ..parallel.ranks import generate_lock, peers_of, share_seed
from ..upstream.methods import Generation, Stock
from ..upstream.patches import override_methods
from ..upstream.transformers_internals import list_as_causal_lm, meshes_of
from .block_lengths import token_cost
from .continuous import BatchingManager, Prompt
from .mirrored_generate import Sharing, generate_on_all_ranks
from .prompts import PrefillProgress, check_prompt_ids, read_prompt, uncached_features
from .runner import can_capture, runner_of
from .speculation import Reply, StockProposer, speculate
from .warming_up import warm_up


class _Call(NamedTuple):
    """What `generate` tells its decoding loop. transformers hands it on among the model's arguments, as `_call`."""

    may_capture: bool  # `disable_compile` is no switch for it: trainers set that, since their weights change
    weights: Callable[[], Mark]  # gives the weights' mark, which it reads once
    cache_given: bool
    sharing: Sharing | None  # with `devices=`
    on_prefill: PrefillProgress | None


class KimiGenerationMixin(GenerationMixin):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        list_as_causal_lm(cls.__name__)

    @functools.wraps(GenerationMixin.generate)
    def generate(
        self,
        *args: Any,
        capture: bool | None = None,
        _sharing: Sharing | None = None,
        _on_prefill: PrefillProgress | None = None,
        **kwargs: Any,
    ) -> Any:
        if needs_mirroring(self):
            return generate_on_all_ranks(self, args, kwargs | {"capture": capture, "_on_prefill": _on_prefill})
        swaps = _swaps_weights(self) or _swaps_weights(kwargs.get("assistant_model"))
        generate = functools.partial(super().generate, *args)
        self._check_files()
        turn = generate_lock if swaps or can_capture(self) else nullcontext()
        cache_given = any(isinstance(x, Cache) for x in (*args, *kwargs.values()))
        weights = functools.cache(lambda: weights_mark(self))
        is_assistant = getattr(kwargs.get("generation_config"), "is_assistant", None)  # transformers crops its cache
        remembers = kwargs.pop("_remember", True) and not is_assistant
        if kwargs.get("cache_implementation") != "paged":  # which goes to `generate_batch`
            call = _Call(capture is None or capture, weights, cache_given, _sharing, _on_prefill)
            kwargs |= {"_call": call, "_remember": False}
        with (
            turn,
            advising_on_memory(peers_of(self)),
            reporting_host_faults([experts.hot for experts in self.get_decoder()._offloaded]),
        ):
            if adapters := self.get_decoder()._adapters:  # before caches and graphs take note of the weights
                adapters.look()
            if not remembers:
                return generate(**kwargs)
            settings = functools.cache(lambda: self._settings_of(*args[1:2], **kwargs))
            # A cache cannot tell virtual tokens from the prompt's, so each such call has a mark of its own.
            mark = (lambda: Mark(os.urandom(16), None, None)) if _has_virtual_tokens(self) else weights
            return generate_from_cache(self, generate, args[0] if args else None, kwargs, mark, settings)

    def _settings_of(self, generation_config: GenerationConfig | None = None, **kwargs: Any) -> GenerationConfig:
        return Generation.prepare_config.of(self)(generation_config, **kwargs)[0]

    def warm_up(self, assistant_model: Any = None, batched: bool = False) -> None:
        """Compiles the kernels and captures the steps, so that no later call waits for that.

        If `batched`, the steps are those of `generate_batch`. Call it after adding any adapter, and under torchrun on
        every rank. On a CPU it does nothing.
        """
        with generate_lock:
            warm_up(self, assistant_model, batched)

    def generate_batch(
        self,
        inputs: Sequence[Prompt],
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: Any = None,
        record_timestamps: bool = False,
        progress_bar: bool = False,
        persistent_manager: bool = False,
        warmup: bool = True,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Answers many prompts, which join and leave the batch between steps. A bad one alone gets an `error`.

        Each is a list of ids, or a processor's output for one conversation. `kwargs` are `assistant_model`, for a
        draft, and settings of the generation config.
        """
        if isinstance(inputs, Mapping | str):
            raise ValueError("`generate_batch` takes a list, with the ids or the processor's output for each prompt")
        manager = BatchingManager(self, generation_config, continuous_batching_config, **kwargs)
        return manager.answer_all(inputs, record_timestamps, progress_bar)

    def init_continuous_batching(
        self,
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: Any = None,
        workload_hints: Any = None,
        **kwargs: Any,
    ) -> BatchingManager:
        return BatchingManager(self, generation_config, continuous_batching_config, **kwargs)

    @Generation.prepare_config
    def _complete_settings(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        """Adds a stop token, and turns `use_cache` on for a caller who gives a cache.

        A model that was tuned on plain text ends with the tokenizer's `eos_token`, and not with a reply's.
        """
        settings, model_kwargs = stock(*args, **kwargs)
        if any(isinstance(x, Cache) for x in model_kwargs.values()):
            settings.use_cache = True  # or each step would add the whole sequence to it again
        if settings.max_new_tokens is not None and settings.max_length == self.generation_config.max_length:
            settings.max_length = None  # the release's is its context, and transformers would warn of both at each call
        stops, own = settings.eos_token_id, self.generation_config.eos_token_id
        if self._text_end is not None and stops is not None and stops == own and "eos_token_id" not in kwargs:
            listed = stops if isinstance(stops, list) else [stops]
            settings.eos_token_id = list(dict.fromkeys([*listed, self._text_end]))
        return settings, model_kwargs

    @Generation.may_compile
    def _compile_only_if_asked(
        self, stock: Stock, model_kwargs: dict[str, Any], generation_config: GenerationConfig
    ) -> bool:
        """Compiles only with a `compile_config`, since compiling takes minutes and gains little over capture."""
        offloaded = self.get_decoder()._offloaded
        if generation_config.compile_config is None or meshes_of(self) is not None or offloaded:
            return False
        return stock(model_kwargs, generation_config)

    @contextmanager
    def _decoding(
        self, call: _Call | None, settings: GenerationConfig, prompt: Tensor, model_kwargs: dict[str, Any]
    ) -> Iterator[None]:
        """Has the steps of a decoding loop within it compiled or captured."""
        cache = model_kwargs.get("cache")
        if Generation.may_compile.of(self)(model_kwargs, settings):
            with generate_lock:
                yield
        elif (
            cache is None
            or is_recording(cache)
            or settings.is_assistant
            or not (call and call.may_capture and can_capture(self))
        ):
            yield
        else:
            kept = settings.return_dict_in_generate or call.cache_given
            with runner_of(self).decoding(cache, settings.max_length - prompt.shape[1], call.weights, kept):
                yield

    @Generation.sample
    def _captured_sampling(self, stock: Stock, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._stock_loop(functools.partial(stock, input_ids, *args), input_ids, kwargs, beams=False)

    @Generation.beam_search
    def _captured_beam_search(self, stock: Stock, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._stock_loop(functools.partial(stock, input_ids, *args), input_ids, kwargs, beams=True)

    def _stock_loop(self, loop: Stock, input_ids: Tensor, kwargs: dict[str, Any], beams: bool) -> Any:
        kwargs.pop("tokenizer", None)  # it was for `stop_strings`, and the loop would pass it on to the model
        call, lists = kwargs.pop("_call", None), (kwargs.pop("logits_processor"), kwargs.pop("stopping_criteria"))
        if call is not None:
            lists = self._loop_lists(call, *lists, shares_scores=beams)
            kwargs["_on_prefill"] = call.on_prefill
        with self._decoding(call, kwargs["generation_config"], input_ids, kwargs):
            return loop(logits_processor=lists[0], stopping_criteria=lists[1], **kwargs)

    def _loop_lists(self, call: _Call, processors: Any, criteria: Any, shares_scores: bool) -> tuple[Any, Any]:
        """Gives a loop's logits processors and stopping criteria, which with `devices=` keep the ranks in step."""
        for processor in processors:
            if isinstance(processor, UnbatchedClassifierFreeGuidanceLogitsProcessor) and processor.model is self:
                # Or each of its passes would read all weights.
                override_methods(processor, {"model": functools.partial(self, _remember=False)})
        if call.sharing is None:
            return processors, criteria
        return call.sharing.lists(processors, criteria, shares_scores)

    @Generation.assisted_decoding
    def _speculative_decoding(
        self,
        stock: Stock,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: BaseStreamer | None = None,
        assistant_model: Any = None,
        assistant_tokenizer: Any = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        _call: _Call | None = None,
        **model_kwargs: Any,
    ) -> Any:
        if len(input_ids) > 1:
            raise ValueError(f"Speculative decoding takes one prompt at a time, not {len(input_ids)}")
        if model_kwargs.get("cache") is None:
            raise ValueError("Speculative decoding needs a cache: leave `use_cache` on")
        if _call is not None:
            logits_processor, stopping_criteria = self._loop_lists(_call, logits_processor, stopping_criteria, True)
            model_kwargs["_on_prefill"] = _call.on_prefill
        if _is_draft(assistant_model):
            samples = generation_config.do_sample
            proposer = assistant_model._proposer(self, samples, logits_processor, model_kwargs, token_cost(self))
        else:
            tokenizers = {"target_tokenizer": tokenizer, "assistant_tokenizer": assistant_tokenizer}
            proposer = StockProposer(self, generation_config, assistant_model=assistant_model, **tokenizers)
        reply = Reply(input_ids, generation_config, logits_processor, stopping_criteria, streamer)
        with self._decoding(_call, generation_config, input_ids, model_kwargs):
            return speculate(self, proposer, reply, model_kwargs)

    @Generation.validate_mode
    def _check_speculation(
        self, stock: Stock, mode: GenerationMode, settings: GenerationConfig, arguments: dict[str, Any]
    ) -> None:
        draft: Any = arguments.get("assistant_model")
        if _is_draft(draft):
            draft.config.check_target(self.config)
            if settings.num_beams > 1 or settings.prompt_lookup_num_tokens or settings.output_hidden_states:
                raise ValueError(
                    "A draft goes with none of `num_beams`, `prompt_lookup_num_tokens` and `output_hidden_states`"
                )
        if mode == GenerationMode.ASSISTED_GENERATION:
            for name in ("assistant_ensemble_weight", "assistant_early_exit", "use_mtp", "speculation_type"):
                if getattr(settings, name):
                    raise ValueError(f"Kimi K3 does not implement `{name}`")
            spread = self.config.distributed_config if meshes_of(self) is not None else None
            split_states = spread is not None and spread.enable_sequence_parallel and _is_draft(draft)
            if arguments.get("synced_gpus") or split_states or (spread is not None and spread.pp_size > 1):
                raise ValueError(
                    "Speculative decoding runs with neither pipeline stages nor FSDP, and a draft not with "
                    "sequence parallelism"
                )
        stock(mode, settings, arguments)

    @Generation.validate_kwargs
    def _allow_own_arguments(self, stock: Stock, model_kwargs: dict[str, Any]) -> None:
        for name in ("hidden_states_kind", "_call", "_remember"):  # which the signature of `forward` does not show
            model_kwargs.pop(name, None)  # this dict is a copy
        stock(model_kwargs)

    @Generation.prepare_inputs
    def _check_prompt(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        """Checks the prompt before images are encoded and a cache is made for it."""
        prompt, name, model_kwargs = stock(*args, **kwargs)
        config, mask = self.config.get_text_config(), model_kwargs.get("attention_mask")
        if not prompt.numel():
            raise ValueError("The prompt has no tokens")
        if name == "input_ids":
            if prompt.dim() != 2 or prompt.is_floating_point():
                raise ValueError(
                    f"`input_ids` must be integers [batch, tokens], not {prompt.dtype} {list(prompt.shape)}"
                )
            check_prompt_ids(self, prompt)
        if mask is not None:
            check_mask(mask, *prompt.shape[:2])
            cache = model_kwargs.get("cache", model_kwargs.get("past_key_values"))
            length, past = prompt.shape[1], 0 if cache is None else int(cache.get_seq_length())
            if mask.shape[1] not in (length, past + length):
                raise ValueError(f"`attention_mask` is {mask.shape[1]} wide, for {length} new and {past} cached tokens")
            if mask.any():  # else it is refused as padding
                check_mask_values(mask)
        check_length(prompt.shape[1] if mask is None else mask.shape[-1], config)
        return prompt, name, model_kwargs

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None, cache: Cache, **_: Any) -> Tensor | None:
        """With a static cache, the mask stays two-dimensional and is padded to a size that never changes."""
        if attention_mask is None:
            return None
        return F.pad(attention_mask.bool(), (0, max(0, cache.get_max_length() - attention_mask.shape[1])))

    @Generation.prefill
    def _read_prompt(
        self,
        stock: Stock,
        input_ids: Tensor,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        **kwargs: Any,
    ) -> Any:
        on_prefill = model_kwargs.pop("_on_prefill", None)  # the steps that follow have no use for it
        mask, cache = model_kwargs.get("attention_mask"), model_kwargs.get("cache")
        if mask is not None and not mask.any(-1).all():
            raise ValueError(f"Row {int(mask.any(-1).int().argmin())} of the prompt is all padding")
        past = 0 if cache is None else cached_tokens(cache)
        prompt = input_ids if model_kwargs.get("inputs_embeds") is None else model_kwargs["inputs_embeds"]
        visual = {kind: (model_kwargs.get("mm_encoder_outputs") or {}).get(kind) for kind in ("image", "video")}
        if kwargs.get("is_first_iteration", True):
            new = prompt if mask is not None and mask.shape[1] > prompt.shape[1] else prompt[:, past:]
            check_media_given(new, self, **visual, audio=model_kwargs.get("input_features"))
        for kind, encoded in visual.items():
            if encoded is not None and past:
                placeholders = input_ids == getattr(self.config, f"{kind}_token_id", -1)
                encoded.pooler_output = uncached_features(encoded.pooler_output, placeholders, past)
        if generation_config.do_sample and meshes_of(self) is not None:
            share_seed(peers_of(self).meshes, self.device)
        return read_prompt(self, stock, input_ids, generation_config, model_kwargs, past, on_prefill, **kwargs)


def _is_draft(assistant: Any) -> bool:
    return hasattr(assistant, "_proposer")  # not by class: a checkpoint's copy of this code has no drafts in it


def _has_virtual_tokens(model: GenerationMixin) -> bool:
    """Says whether PEFT, which lends the model this method for a call, puts learnt tokens before the prompt."""
    wrapper = getattr(model.prepare_inputs_for_generation, "__self__", None)
    return getattr(getattr(wrapper, "active_peft_config", None), "is_prompt_learning", False)


def _swaps_weights(model: nn.Module | None) -> bool:
    places = set(getattr(model, "hf_device_map", {}).values())
    return "disk" in places or ("cpu" in places and len(places) > 1)
