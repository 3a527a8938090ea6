"""What the tokenizers and processors of every family share."""

import json
import os
from pathlib import Path
from typing import Any, Self

from transformers import ProcessorMixin
from transformers.utils import PushToHubMixin

from ..checkpoint.json_files import VOCABULARIES, check_processor_files
from ..checkpoint.remote_code import unlink_links
from ..upstream.methods import Processing, Stock
from ..upstream.patches import IS_INSTALLED, patch_on_import
from .limits import SharesMediaLimits, without_limits
from .pipeline import PIPELINE_WRAPPERS
from .trl_records import TRL_WRAPPERS

if not IS_INSTALLED:  # a checkpoint's copy of this code has no `auto.py`
    patch_on_import(PIPELINE_WRAPPERS, TRL_WRAPPERS)


class SavedWithCode(PushToHubMixin):
    """Saves a folder that loads, with `trust_remote_code=True`, where this package is not installed."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        check_processor_files(pretrained_model_name_or_path, kwargs.get("subfolder"))
        return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)  # type: ignore[misc]

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any
    ) -> tuple[str, ...]:
        """Writes the settings and the code. Symbolic links in their place are replaced, never written through."""
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        files = self._write_files(folder)
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", folder.name), **kwargs)
        return tuple(map(str, files))

    def _write_files(self, folder: Path) -> list[Path]:
        raise NotImplementedError


class Processor(SharesMediaLimits, ProcessorMixin):
    """The base of every family's processor. It goes before any native class."""

    part_classes: dict[str, Any]  # by attribute

    def _adopt_parts(self) -> None:
        if "padding_side" not in self.tokenizer.init_kwargs:  # as batched generation needs
            self.tokenizer.padding_side = "left"

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Self:
        check_processor_files(folder := Path(pretrained_model_name_or_path, kwargs.get("subfolder") or ""))
        # Without one, transformers would make a tokenizer that knows only its special tokens.
        if folder.is_dir() and "tokenizer" not in kwargs and not any((folder / x).is_file() for x in VOCABULARIES):
            raise FileNotFoundError(f"{folder} has no vocabulary: none of {', '.join(VOCABULARIES)}")
        return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Does nothing, since `save_pretrained` always writes the code."""

    @Processing.load_parts.on_class
    def _load_by_class(
        cls, stock: Stock, pretrained_model_name_or_path: str, processor_dict: dict[str, Any], **kwargs: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Loads each part by our class. The Auto classes' parts would need torchvision, or be a release's own code."""
        outer = {"return_unused_kwargs": kwargs.pop("return_unused_kwargs", False)}
        if "chat_template" in kwargs:
            outer["chat_template"] = kwargs.pop("chat_template")
        for name in ("trust_remote_code", "dtype", "torch_dtype", "device_map"):  # a pipeline passes the model's too
            kwargs.pop(name, None)
        parts = {name: kwargs.pop(name, None) for name in cls.part_classes}
        for name, part_class in cls.part_classes.items():
            if parts[name] is None:
                own = kwargs if name == "image_processor" else without_limits(kwargs)
                parts[name] = part_class.from_pretrained(pretrained_model_name_or_path, **own)
        return processor_dict | parts, outer


def as_prompts(text: object) -> list[str]:
    """Gives a processor's raw `text`, as a batch."""
    texts = [text] if isinstance(text, str) else text
    if not isinstance(texts, list | tuple) or not all(isinstance(item, str) for item in texts):
        raise ValueError("`text` must be a string or a list of strings. Pass a conversation as `messages`.")
    if not texts or not all(texts):
        raise ValueError("The prompt is empty.")
    return list(texts)


def check_counts(kind: str, token: str, wanted: list[int], given: list[int]) -> None:
    """Refuses media that do not match their placeholders in number.

    `wanted` counts each prompt's placeholders. `given` counts each prompt's media, or all of them as one.
    """
    for row, (placeholders, count) in enumerate(zip(wanted if len(given) > 1 else [sum(wanted)], given, strict=True)):
        if placeholders != count:
            raise ValueError(
                f"{f'Prompt {row}' if len(given) > 1 else 'The input'} has {placeholders} {kind} placeholders, but "
                f"{count} were given. Mark each {kind} with {token} in raw text, or give it a part in a message."
            )


def write_json(path: Path, settings: dict[str, Any]) -> Path:
    text = json.dumps(settings, indent=2, ensure_ascii=False) + "\n"
    unlink_links(path.parent, [path.name])
    path.write_text(text, encoding="utf-8")
    return path
