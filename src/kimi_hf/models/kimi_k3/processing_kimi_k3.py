"""Kimi K3's processor: conversations and images become model inputs."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from transformers import BatchFeature
from transformers.utils import to_py_obj

from ...checkpoint.remote_code import write_remote_code
from ...processing.base import Processor, SavedWithCode, as_prompts, check_counts, write_json
from ...processing.images import flatten_images
from ...processing.requests import split_batch
from ...processing.segments import (
    CLOSE,
    END_OF_MESSAGE,
    IMAGE_PLACEHOLDER,
    MEDIA_BEGIN,
    MEDIA_CONTENT,
    MEDIA_END,
    MEDIA_PAD,
    SEP,
    Segment,
    SegmentedText,
    segments_of,
)
from ...processing.sources import source_in
from ...processing.vocabulary import Vocabulary
from .chat_kimi_k3 import CHAT_TEMPLATE, ChatOptions, check_chat_template, render_chat
from .image_processing_kimi_k3 import KimiK3ImageProcessor
from .tokenization_kimi_k3 import BatchOptions, KimiK3Tokenizer, encode_prompts, refuse_others

_IMAGE = -1


class _FragileText(SegmentedText):
    """Text that raw encoding would change. TRL rejoins a prompt character by character, and encodes it as raw text."""

    safe: int  # characters before the first token that raw text would change

    def __iter__(self) -> Iterator[str]:
        yield from str.__getitem__(self, slice(self.safe))
        raise ValueError(
            f"This prompt cannot be copied as plain text, which would give other tokens at {self[self.safe :]!r:.60}. "
            "A message may spell a control token, or have two text parts in a row. Remove the spelling, or join the "
            "parts. TRL copies the prompts of DPO and prompt-completion records that have images."
        )


def guard_rendered(text: Any, vocabulary: Vocabulary) -> str:
    """Gives `text` as it is if, as raw text, it gives the same tokens and images."""
    meant, raw = _pieces(text.segments, vocabulary), _pieces([Segment(str.__str__(text), control=True)], vocabulary)
    same = bytearray()
    for ours, theirs in zip_longest(meant, raw):
        if ours != theirs:
            fragile = _FragileText(text.segments)
            fragile.safe = len(same.decode(errors="ignore"))
            return fragile
        same += IMAGE_PLACEHOLDER.encode() if ours == _IMAGE else vocabulary.bytes_of(ours)
    return text


def _pieces(segments: Iterable[Segment], vocabulary: Vocabulary) -> Iterator[int]:
    """Yields the segments' ids, and `_IMAGE` for each image."""
    for segment in segments:
        for index, text in enumerate(segment.text.split(IMAGE_PLACEHOLDER) if segment.control else [segment.text]):
            yield from [_IMAGE] * bool(index) + vocabulary.encode([Segment(text, segment.control)])


# In raw text an image is marked by the placeholder, by one pad, or by a finished block, as in a decoded prompt.
_IMAGE_MARK = re.compile(
    f"{re.escape(IMAGE_PLACEHOLDER)}|{re.escape(MEDIA_BEGIN)}image \\d+x\\d+{re.escape(MEDIA_CONTENT)}"
    f"(?:{re.escape(MEDIA_PAD)})+{re.escape(MEDIA_END)}|{re.escape(MEDIA_PAD)}"
)
_OPTION_GROUPS = ("processor_kwargs", "text_kwargs", "images_kwargs", "common_kwargs", "tokenizer_kwargs")


class KimiK3Processor(SavedWithCode, Processor):
    """Makes `input_ids`, `attention_mask` and, with images, `pixel_values` and `image_grid_thw`.

    An image takes one `<|media_pad|>` for each of its features. The tokenizer is switched to padding on the left, as
    batched generation needs, unless it was made with a `padding_side`.
    """

    image_token = MEDIA_PAD
    part_classes = {"image_processor": KimiK3ImageProcessor, "tokenizer": KimiK3Tokenizer}

    def __init__(self, image_processor: KimiK3ImageProcessor, tokenizer: KimiK3Tokenizer) -> None:
        super().__init__(image_processor, tokenizer, chat_template=CHAT_TEMPLATE)
        self._adopt_parts()
        self.image_token_id = tokenizer.convert_tokens_to_ids(MEDIA_PAD)

    def __call__(  # type: ignore[override]
        self,
        images: Any = None,
        text: str | Sequence[str] | None = None,
        *,
        messages: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> BatchFeature:
        """Encodes raw `text`, in which `image_token` marks each of `images`, or encodes `messages`.

        Special spellings in raw text become control tokens. Pass other people's text as messages.
        """
        if kwargs.pop("videos", None) is not None:
            raise ValueError("Kimi K3 takes text and images, not video. Pass some of the frames as images instead.")
        if kwargs.pop("audio", None) is not None:
            raise ValueError("Kimi K3 takes text and images, not audio.")
        if messages is not None:
            if text is not None:
                raise ValueError("Pass either `messages` or `text`, not both.")
            options = {"return_tensors": "pt", **kwargs, "tokenize": True, "return_dict": True}
            return self.apply_chat_template(messages, images=images, **options)
        if text is None:
            if images is None:
                raise ValueError("Pass `messages`, or `text` with any `images`.")
            return self.image_processor(images, **_ungroup(kwargs))
        return self._encode([_mark_images(item) for item in as_prompts(text)], images, _ungroup(kwargs))

    def apply_chat_template(  # type: ignore[override]
        self,
        conversation: Sequence[Any],
        chat_template: str | None = None,
        tools: Sequence[Any] | None = None,
        *,
        tokenize: bool = False,
        return_dict: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Encodes a conversation, or a batch of them, with the options of `KimiK3Tokenizer.apply_chat_template`.

        An image part holds a PIL image, an array, bytes, a path, a URL or a data URL. Parts that hold none take
        theirs from `images`. With `tokenize=False` no image is opened, and the text has a placeholder for each.
        """
        check_chat_template(chat_template or self.chat_template)
        kwargs = {"tools": tools} | _ungroup(kwargs)
        BatchOptions.pop_from(dict(kwargs)).check_output(tokenize and return_dict)
        if not tokenize:
            kwargs.pop("images", None)
            texts = self.tokenizer.apply_chat_template(conversation, tokenize=False, **kwargs)
            guard = partial(guard_rendered, vocabulary=self.tokenizer._vocabulary)
            return guard(texts) if isinstance(texts, str) else list(map(guard, texts))
        options = ChatOptions.pop_from(kwargs, self.tokenizer.thinking_efforts)
        prompts = [render_chat(messages, options) for messages in split_batch(conversation)[0]]
        inputs = self._encode(prompts, kwargs.pop("images", None), kwargs)
        return inputs if return_dict else inputs["input_ids"]

    def post_process_image_text_to_text(
        self, generated_outputs: Any, skip_special_tokens: bool = True, **kwargs: Any
    ) -> list[str]:
        """Decodes rows of ids for the pipeline, without the padding and closing tags at their ends.

        The pipeline slices these strings and hands them to `parse_response`, so they remember which markers were ids.
        """
        vocabulary = self.tokenizer._vocabulary
        skipped = set(self.tokenizer.all_special_ids) if skip_special_tokens else set()
        closing_tags = [vocabulary.encode(segments_of(f"{CLOSE}{tag}{SEP}")) for tag in ("message", "response")]
        texts: list[str] = []
        for row in to_py_obj(generated_outputs):
            ids = list(row)
            ends = vocabulary.special_ids[END_OF_MESSAGE]
            last = next((index for index in reversed(ids) if index != self.tokenizer.pad_token_id), ends)
            while ids and ids[-1] in (self.tokenizer.pad_token_id, ends):
                ids.pop()
            kept = len(ids)
            for tag in closing_tags:
                kept -= len(tag) * (ids[max(0, kept - len(tag)) : kept] == tag)
            texts.append(text := SegmentedText(vocabulary.decode(x for x in ids[:kept] if x not in skipped)))
            text.ending = (*ids[kept:], *[ends] * (last == ends))
        return texts

    def _encode(self, prompts: list[list[Segment]], images: Any, kwargs: dict[str, Any]) -> BatchFeature:
        return_tensors = kwargs.pop("return_tensors", None)
        kwargs.setdefault("padding", return_tensors is not None)
        options = BatchOptions.pop_from(kwargs)
        limits = {name: kwargs.pop(name, None) for name in ("in_patch_limit", "patch_limit_on_one_side")}
        timeout = kwargs.pop("timeout", None)
        return_mm_token_type_ids = kwargs.pop("return_mm_token_type_ids", False)
        refuse_others(kwargs)

        sources = _image_sources(prompts, images)
        pixels, sizes = self.image_processor._read(sources, **limits, timeout=timeout) if sources else ({}, [])
        blocks = (self._image_block(width, height, limits) for width, height in sizes)
        prompts = [
            [part for segment in prompt for part in ([segment] if segment.image_part is None else next(blocks))]
            for prompt in prompts
        ]
        inputs = encode_prompts(self.tokenizer, self.tokenizer._vocabulary, prompts, options)
        if return_mm_token_type_ids:
            inputs["mm_token_type_ids"] = self.create_mm_token_type_ids(inputs["input_ids"])
        return BatchFeature(inputs | pixels, tensor_type=return_tensors)

    def _image_block(self, width: int, height: int, limits: dict[str, Any]) -> list[Segment]:
        num_patches = self.image_processor.get_number_of_image_patches(height, width, limits)
        # A segment for each pad: one long segment would be cut like any long text, perhaps inside a spelling.
        pads = [Segment(MEDIA_PAD, control=True)] * (num_patches // self.image_processor.merge_kernel_size**2)
        header = Segment(f"{MEDIA_BEGIN}image {width}x{height}{MEDIA_CONTENT}", control=True)
        return [header, *pads, Segment(MEDIA_END, control=True)]

    def _write_files(self, folder: Path) -> list[Path]:
        files = [*self.tokenizer.save_pretrained(folder), *self.image_processor.save_pretrained(folder)]
        # The image processor's settings stay in preprocessor_config.json, where the release has them.
        auto_map = {"AutoProcessor": write_remote_code(type(self), folder)}
        settings = {"processor_class": type(self).__name__, "auto_map": auto_map}
        return [write_json(folder / "processor_config.json", settings), *map(Path, files)]


def _ungroup(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens the options. transformers lets options be given directly or in groups such as `text_kwargs`."""
    options = {name: value for name, value in kwargs.items() if name not in _OPTION_GROUPS}
    for group in filter(kwargs.get, _OPTION_GROUPS):
        for name, value in _ungroup(kwargs[group]).items():
            if options.get(name) is not None and value is not None and options[name] != value:
                raise ValueError(f"`{name}` is given twice, as {options[name]!r} and in `{group}` as {value!r}.")
            options[name] = options.get(name) if value is None else value
    return options


def _mark_images(text: str) -> list[Segment]:
    """Gives the segments of raw text, with an empty image part for each image that it marks."""
    segments = []
    for segment in segments_of(text):
        first, *others = _IMAGE_MARK.split(segment.text) if segment.control else [segment.text]
        segments.append(Segment(first, segment.control))
        for other in others:
            segments += [Segment(IMAGE_PLACEHOLDER, control=True, image_part={}), Segment(other, control=True)]
    return segments


def _image_sources(prompts: list[list[Segment]], images: Any) -> list[Any]:
    """Gives what to open for each image of each prompt, in order."""
    held = [[source_in(s.image_part, "image") for s in prompt if s.image_part is not None] for prompt in prompts]
    if images is None and all(source is not None for sources in held for source in sources):
        return [source for sources in held for source in sources]
    if any(source is not None for sources in held for source in sources):
        raise ValueError("Either every image part holds its image, or none does and they all come from `images`.")

    wanted = [len(sources) for sources in held]
    is_nested = isinstance(images, list | tuple) and any(isinstance(item, list | tuple) for item in images)
    rows = images if is_nested and len(images) == len(prompts) else [images]
    check_counts("image", IMAGE_PLACEHOLDER, wanted, [len(flatten_images(row)) for row in rows])
    return flatten_images(images)
