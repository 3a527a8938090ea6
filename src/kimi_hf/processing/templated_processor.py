"""What K2.5's and Dots3-Note's processors add to transformers' own: plain text, limits, and saving with their code."""

import inspect
import json
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from transformers import BatchFeature, ProcessorMixin
from transformers.utils import PROCESSOR_NAME, to_py_obj
from transformers.video_processing_utils import VideoProcessorMixin

from ..checkpoint.remote_code import write_remote_code
from ..upstream.methods import Processing, Stock
from ..upstream.transformers_internals import template_variables
from .audio import flatten_audio, load_sounds
from .base import Processor, as_prompts, check_counts
from .images import flatten_images
from .requests import check_depth, for_template, refuse_unread, split_batch
from .templates import (
    AssistantTurns,
    PlainText,
    check_preserving,
    drop_breakers_when_encoding,
    fill_image_parts,
    json_tools,
    keep_messages_plain,
    media_in,
    template_messages,
)
from .video import flatten_videos

_FLATTEN: dict[str, Any] = {"image": flatten_images, "video": flatten_videos, "audio": flatten_audio}
_GENERATION_BLOCK = re.compile(r"\{%-?\s*generation\s*-?%\}")


class TemplatedProcessor(Processor):
    """A processor whose prompts come from the checkpoint's chat template. It goes before the native class."""

    media_kinds: tuple[str, ...]

    def _adopt_parts(self) -> None:
        self.video_processor._limits = self.image_processor._limits  # one set of switches closes every way in
        super()._adopt_parts()
        keep_messages_plain(self.tokenizer)  # for those who use it alone
        if self.chat_template is None:
            self.chat_template: Any = self.tokenizer.chat_template
        if isinstance(self.chat_template, str):  # a byte-order mark would start every prompt
            self.tokenizer.chat_template = self.chat_template = self.chat_template.removeprefix("\ufeff")
        drop_breakers_when_encoding(self.tokenizer)

    def __call__(
        self, images: Any = None, text: Any = None, videos: Any = None, audio: Any = None, **kwargs: Any
    ) -> BatchFeature:
        """Encodes raw `text`, in which special spellings become control tokens. Pass others' text as messages."""
        if "messages" in kwargs:
            if text is not None or videos is not None or audio is not None:
                raise ValueError("Pass either `messages` or `text`, not both.")
            defaults = {"add_generation_prompt": not kwargs.get("continue_final_message"), "return_tensors": "pt"}
            options: dict[str, Any] = defaults | kwargs | {"tokenize": True, "return_dict": True, "images": images}
            return self.apply_chat_template(options.pop("messages"), **options)
        self._refuse_unread(kwargs)
        if kwargs.get("return_tensors") and "padding" not in kwargs.get("text_kwargs", {}):
            kwargs.setdefault("padding", True)
        return super().__call__(images=images, text=text, videos=videos, audio=audio, **kwargs)

    def apply_chat_template(
        self,
        conversation: Any,
        chat_template: str | None = None,
        tools: Sequence[Any] | None = None,
        *,
        sanitize_control_tokens: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Works as in transformers, but no text becomes a control token unless `sanitize_control_tokens` is False."""
        (conversations, is_batch), template = (
            split_batch(conversation),
            Processing.choose_template.of(self)(chat_template),
        )
        with_soundtracks = bool(kwargs.pop("load_audio_from_video", False)) and "audio" in self.media_kinds
        chats = [
            template_messages(messages, template, self.media_kinds, with_soundtracks) for messages in conversations
        ]
        processor_kwargs = dict(kwargs.pop("processor_kwargs", None) or {})
        if (images := kwargs.pop("images", processor_kwargs.pop("images", None))) is not None:
            fill_image_parts(chats, flatten_images(images))
        kwargs |= for_template(kwargs, chats, template, ProcessorMixin.apply_chat_template) | {
            "tools": json_tools(tools)
        }
        read = template_variables(template) | inspect.signature(ProcessorMixin.apply_chat_template).parameters.keys()
        unread = {name: value for name, value in kwargs.items() if name not in (*read, "preserve_thinking")}
        self._refuse_unread(unread | processor_kwargs)
        if kwargs.get("documents") and "documents" not in template_variables(template):
            raise ValueError("This model's chat template takes no `documents`.")
        check_depth(kwargs, 0)
        self._before_escaping(chats, kwargs, template)
        if sanitize_control_tokens is not False:
            chats, kwargs = PlainText(self.tokenizer)([chats, kwargs])
        plain, template = template, self._after_escaping(chats, kwargs, template)
        if "preserve_thinking" not in read:  # the hook has seen to it
            kwargs.pop("preserve_thinking", None)
        finds_turns = kwargs.get("return_assistant_tokens_mask") and not _GENERATION_BLOCK.search(template)
        if finds_turns:
            kwargs["return_assistant_tokens_mask"] = False

        output = super().apply_chat_template(
            chats if is_batch else chats[0],
            template,
            processor_kwargs=processor_kwargs,
            sanitize_control_tokens=False,
            **kwargs,
        )
        if finds_turns and isinstance(output, BatchFeature):
            output["assistant_masks"] = self._assistant_masks(output["input_ids"], plain, kwargs)
        return output

    def _before_escaping(self, chats: list[Any], options: dict[str, Any], template: str) -> None:
        """Lets a family whose prompt is not all in its template change the messages and options."""

    def _after_escaping(self, chats: list[Any], options: dict[str, Any], template: str) -> str:
        """Lets a family add the parts of its prompt that take control tokens. Returns the template to render."""
        return check_preserving(chats, options, template)

    def _refuse_unread(self, options: dict[str, Any]) -> None:
        """Refuses options that nothing reads. transformers would log them and go on."""
        groups = self.valid_processor_kwargs.__annotations__
        parts = (getattr(self, name, None) for name in ("image_processor", "video_processor", "feature_extractor"))
        kinds = (*groups.values(), *(getattr(part, "valid_kwargs", None) for part in parts))
        read = {*groups, "common_kwargs", "images", "timeout", "sanitize_control_tokens"}
        read |= {name for kind in kinds for name in getattr(kind, "__annotations__", ())}
        nested = (options[name] for name in options if name.endswith("_kwargs") and isinstance(options[name], dict))
        for given in (options, *nested):
            refuse_unread(given, read)

    def _assistant_masks(self, input_ids: Any, template: str, options: dict[str, Any]) -> Any:
        def render(messages: list[Any], add_generation_prompt: bool) -> str:
            as_text: dict[str, Any] = options | {"continue_final_message": False, "tokenize": False}
            as_text["add_generation_prompt"] = add_generation_prompt
            return self.apply_chat_template(messages, template, **as_text)

        turns = AssistantTurns.learn(render, self.tokenizer)
        not_written = {self.tokenizer.pad_token_id, *(getattr(self, f"{k}_token_id") for k in self.media_kinds)}
        not_written.discard(turns.end)
        masks = [
            [int(flag and index not in not_written) for index, flag in zip(row, turns.mask(row), strict=True)]
            for row in to_py_obj(input_ids)
        ]
        if isinstance(input_ids, list):
            return masks
        return np.array(masks) if isinstance(input_ids, np.ndarray) else input_ids.new_tensor(masks)

    @Processing.find_media
    def _media_sources(self, stock: Stock, conversations: Any, *args: Any) -> tuple[Any, ...]:
        """Finds the sources of the messages' media, and opens none yet."""
        images, videos, audio = ([media_in(messages, kind) for messages in conversations] for kind in _FLATTEN)
        return images, videos, audio if any(audio) else [], {}

    def prepare_inputs_layout(
        self, images: Any = None, text: Any = None, videos: Any = None, audio: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Gives flat lists of sources, which it checks against the prompts before any is opened."""
        texts = None if text is None else as_prompts(text)
        flat = {}
        for kind, given in zip(_FLATTEN, (images, videos, audio), strict=True):
            flat[kind] = _FLATTEN[kind](given) or None
            if kind not in self.media_kinds and flat[kind]:
                raise ValueError(f"This model takes text and {', '.join(self.media_kinds)}, not {kind}.")
            if kind in self.media_kinds and texts is not None:
                _check_placeholders(kind, getattr(self, f"{kind}_token"), texts, given)
        return flat["image"], texts, flat["video"], flat["audio"]

    def validate_inputs(self, **kwargs: Any) -> None:
        if all(kwargs[name] is None for name in ("images", "text", "videos", "audio")):
            raise ValueError("Pass `messages`, or `text` with any media.")

    @Processing.images
    def _encode_images(self, stock: Stock, images: list[Any], **kwargs: Any) -> tuple[Any, list[str]]:
        inputs = self.image_processor(images, **kwargs)
        return inputs, [self.replace_image_token(inputs, index) for index in range(len(images))]

    @Processing.videos
    def _encode_videos(self, stock: Stock, videos: list[Any], **kwargs: Any) -> tuple[Any, list[str]]:
        inputs = self.video_processor(videos, **kwargs | {"return_tensors": None})
        return inputs, [self.replace_video_token(inputs, index) for index in range(len(videos))]

    @Processing.audio
    def _encode_audio(self, stock: Stock, audio: list[Any], **kwargs: Any) -> tuple[Any, list[str]]:
        rate = self.feature_extractor.sampling_rate
        return stock(load_sounds(audio, rate, self.image_processor._limits), **kwargs)

    def check_argument_for_proper_class(self, argument_name: str, argument: Any) -> Any:
        if argument_name == "video_processor" and isinstance(argument, VideoProcessorMixin):
            return VideoProcessorMixin  # transformers finds that class by name only if torchvision is installed
        return super().check_argument_for_proper_class(argument_name, argument)

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any
    ) -> list[str]:
        """Writes transformers' layout, and the code. Links in their place are replaced, never written through."""
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".processor.", dir=folder) as scratch:
            super().save_pretrained(scratch)
            with _editing(Path(scratch, PROCESSOR_NAME)) as settings:
                settings["auto_map"] = {"AutoProcessor": write_remote_code(type(self), scratch)}
                image_code = write_remote_code(type(self.image_processor), scratch)
                settings["image_processor"]["auto_map"] = {"AutoImageProcessor": image_code}
            with _editing(Path(scratch, "tokenizer_config.json")) as settings:
                settings.pop("sanitize_control_tokens", None)  # with it, the native processors give no masks
            files = [path.relative_to(scratch) for path in Path(scratch).rglob("*") if path.is_file()]
            for file in files:
                (folder / file).parent.mkdir(exist_ok=True)
                Path(scratch, file).replace(folder / file)
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", folder.name), **kwargs)
        return [str(folder / file) for file in files]


@contextmanager
def _editing(path: Path) -> Iterator[dict[str, Any]]:
    settings = json.loads(path.read_text(encoding="utf-8"))
    yield settings
    path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _check_placeholders(kind: str, token: str, texts: Sequence[str], given: Any) -> None:
    wanted, total = [text.count(token) for text in texts], len(_FLATTEN[kind](given))
    rows = given if isinstance(given, list | tuple) and len(given) == len(texts) else []
    # A plain list may hold one video's frames or one sound's samples, and then says nothing of the prompts.
    per_prompt = bool(rows) and all(isinstance(row, list) and _is_row(kind, row) for row in rows)
    counts = [len(row) for row in rows] if per_prompt else [total]
    check_counts(kind, token, wanted, counts)


def _is_row(kind: str, items: list[Any]) -> bool:
    return len(flat := _FLATTEN[kind]([items])) == len(items) and all(a is b for a, b in zip(flat, items, strict=True))
