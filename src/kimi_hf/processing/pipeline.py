"""Adapts transformers' `image-text-to-text` pipeline to our processors. Other models' pipelines stay as they are.

The pipeline opens the images of `pipe(image, text=...)` itself, under none of our limits, and passes every option that
it does not know on to the processor, those for `generate` too. It has no hook for either, so two of its methods are
wrapped.
"""

from collections.abc import Callable
from typing import Any

from transformers import GenerationConfig

from ..upstream.methods import Pipeline
from ..upstream.patches import Wrappers
from ..upstream.transformers_internals import is_constructed
from .limits import pop_limits
from .requests import FOR_DECODING

_FOR_GENERATE = {*vars(GenerationConfig()), "streamer", "assistant_model", "logits_processor", "stopping_criteria"}
_FOR_GENERATE -= {"max_length", "max_new_tokens"}  # the first is the prompt's there, and the pipeline knows the second


def _is_ours(pipe: Any) -> bool:
    return hasattr(getattr(pipe.processor, "image_processor", None), "_limits")


def _sorting_options(sanitize: Callable[..., Any]) -> Callable[..., Any]:
    def run(pipe: Any, **options: Any) -> Any:
        if _is_ours(pipe):
            if (limits := pop_limits(options)) and is_constructed(pipe):
                raise ValueError(f"A call cannot set `{min(limits)}`. Give it to `pipeline`, or to the processor.")
            for name, value in limits.items():
                setattr(pipe.processor, name, value)
            if settings := {name: options.pop(name) for name in _FOR_GENERATE & options.keys()}:
                options["generate_kwargs"] = settings | (options.get("generate_kwargs") or {})
            if unread := [name for name in FOR_DECODING if options.get(name) is not None]:
                raise ValueError(f"The pipeline has no option `{unread[0]}`. It takes those of `generate`.")
        return sanitize(pipe, **options)

    return run


def _leaving_images_closed(preprocess: Callable[..., Any]) -> Callable[..., Any]:
    def run(pipe: Any, inputs: Any = None, **options: Any) -> Any:
        if not (_is_ours(pipe) and isinstance(inputs, dict)):
            return preprocess(pipe, inputs, **options)
        options.pop("continue_final_message", None)
        options |= options.pop("processor_kwargs", None) or {}
        encoded = pipe.processor(images=inputs["images"], text=inputs["text"], return_tensors="pt", **options)
        encoded = encoded.to(dtype=pipe.dtype)
        encoded["text"] = inputs["text"]
        return encoded

    return run


PIPELINE_WRAPPERS: Wrappers = {
    "transformers.pipelines.image_text_to_text": {
        f"ImageTextToTextPipeline.{Pipeline.sort_options.name}": _sorting_options,
        "ImageTextToTextPipeline.preprocess": _leaving_images_closed,
    }
}
