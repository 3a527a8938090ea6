"""Kimi K3's tokenizer."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MethodType
from typing import Any, Self

from tokenizers import Encoding, Tokenizer
from transformers import AddedToken, BatchEncoding, PreTrainedTokenizerBase, TokenizersBackend
from transformers.utils import CONFIG_NAME, to_py_obj

from ...checkpoint.files import Source
from ...checkpoint.json_files import read_json_object
from ...checkpoint.remote_code import unlink_links, write_remote_code
from ...processing.base import SavedWithCode, write_json
from ...processing.requests import refuse_unread, split_batch
from ...processing.segments import (
    CLOSE,
    END_OF_MESSAGE,
    MEDIA_BEGIN,
    MEDIA_CONTENT,
    MEDIA_END,
    MEDIA_PAD,
    OPEN,
    SEP,
    Segment,
    SegmentedText,
    segments_of,
    well_formed,
)
from ...processing.vocabulary import NUM_SPECIAL_IDS, RUN_LENGTH, Vocabulary, add_special_ids, read_bpe, reserved_name
from ...upstream.methods import Stock, Tokenizing
from ...upstream.torch_internals import tree_leaves
from ...upstream.transformers_internals import with_backend
from .chat_kimi_k3 import CHAT_TEMPLATE, K3_EFFORTS, K31_EFFORTS, ChatOptions, check_chat_template, render_chat
from .reply_kimi_k3 import RESPONSE_TEMPLATE, ReplyParser, ReplyStreamer

# transformers passes these on its own, and there is nothing for them to change: no token is ever added, text in a
# message is always kept apart from control tokens, and a video is refused.
_WITHOUT_EFFECT = ("add_special_tokens", "sanitize_control_tokens", "return_token_type_ids", "num_frames", "fps")


@dataclasses.dataclass(frozen=True)
class BatchOptions:
    padding: bool | str = False
    padding_side: str | None = None
    pad_to_multiple_of: int | None = None
    truncation: bool | str | None = None
    max_length: int | None = None
    return_attention_mask: bool | None = None
    return_assistant_tokens_mask: bool = False

    @classmethod
    def pop_from(cls, kwargs: dict[str, Any]) -> "BatchOptions":
        """Takes the padding and truncation options out of a call's keyword arguments."""
        options = {field.name: kwargs.pop(field.name, None) for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in options.items() if value is not None})

    def check_output(self, returns_dict: bool) -> None:
        if self.return_assistant_tokens_mask and not returns_dict:
            raise ValueError("`return_assistant_tokens_mask=True` requires `tokenize=True` and `return_dict=True`.")


def refuse_others(kwargs: Mapping[str, Any]) -> None:
    refuse_unread(kwargs, _WITHOUT_EFFECT)


def encode_prompts(
    tokenizer: PreTrainedTokenizerBase,
    vocabulary: Vocabulary,
    prompts: Sequence[Sequence[Segment]],
    options: BatchOptions,
) -> dict[str, Any]:
    """Gives `input_ids` and the masks that were asked for, each a list with one row for each prompt."""
    id_rows, assistant_rows = [], []
    for prompt in prompts:
        ids: list[int] = []
        by_assistant: list[int] = []
        for segment in prompt:
            ids += vocabulary.encode([segment])
            by_assistant += [int(segment.generated)] * (len(ids) - len(by_assistant))
        kept = _kept_span(ids, tokenizer, vocabulary, options)
        id_rows.append(ids[kept])
        assistant_rows.append(by_assistant[kept])

    rows = tokenizer.pad(
        {
            "input_ids": id_rows,
            "token_type_ids": assistant_rows,
        },  # `pad` fills only keys that it knows; this one with 0
        padding=options.padding,
        padding_side=options.padding_side,
        pad_to_multiple_of=options.pad_to_multiple_of,
        max_length=options.max_length,
        return_attention_mask=options.return_attention_mask,
        verbose=False,
    )
    assistant_masks = rows.pop("token_type_ids")
    return {**rows, "assistant_masks": assistant_masks} if options.return_assistant_tokens_mask else dict(rows)


def _kept_span(
    ids: list[int], tokenizer: PreTrainedTokenizerBase, vocabulary: Vocabulary, options: BatchOptions
) -> slice:
    limit = tokenizer.model_max_length if options.max_length is None else options.max_length
    if options.truncation in (None, False, "do_not_truncate") or len(ids) <= limit:
        return slice(None)
    if limit < 1:
        raise ValueError(f"`max_length` must be positive, not {limit}.")
    if tokenizer.truncation_side == "left":
        kept, dropped = slice(-limit, None), ids[:-limit]
    else:
        kept, dropped = slice(limit), ids[limit:]
    image_ids = {vocabulary.special_ids[name] for name in (MEDIA_BEGIN, MEDIA_CONTENT, MEDIA_PAD, MEDIA_END)}
    if not image_ids.isdisjoint(dropped):
        raise ValueError(
            f"Truncating a prompt of {len(ids)} tokens to {limit} would cut an image. "
            "Raise `max_length`, or lower `in_patch_limit` so that images take fewer tokens."
        )
    return kept


_VOCAB_FILE = "tiktoken.model"
_END_OF_TEXT = "[EOS]"
_RELEASE_SPECIALS = {  # by offset from the end of the ranks
    0: "[BOS]",
    1: _END_OF_TEXT,
    2: END_OF_MESSAGE,
    3: OPEN,
    4: CLOSE,
    5: SEP,
    6: "[start_header_id]",
    7: "[end_header_id]",
    9: "[EOT]",
    18: MEDIA_BEGIN,
    19: MEDIA_CONTENT,
    20: MEDIA_END,
    21: MEDIA_PAD,
    65: "<osagent_mode>",
    254: "[UNK]",
    255: "[PAD]",
}
_ROLES = {"bos_token": "[BOS]", "eos_token": END_OF_MESSAGE, "unk_token": "[UNK]", "pad_token": "[PAD]"}
_TAG_MARKERS = (OPEN, CLOSE, SEP)  # the release does not flag these as special, so `skip_special_tokens` keeps them
_OPTIONAL_SETTINGS = ("padding_side", "truncation_side", "split_special_tokens", "thinking_efforts")


class _BySegments:
    """A backend for text that has segments or half a character, or is long enough to be cut."""

    def __init__(self, backend: Tokenizer, vocabulary: Vocabulary, plain: bool) -> None:
        self.backend: Any = backend
        self.vocabulary, self.plain = vocabulary, plain

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def encode_batch(self, inputs: Sequence[Any], add_special_tokens: bool, is_pretokenized: bool) -> list[Encoding]:
        def encode(text: Any) -> Encoding:
            if is_pretokenized:
                return self.vocabulary.encoding(Segment(word, not self.plain) for word in text)
            return self.vocabulary.encoding([Segment(text)] if self.plain else segments_of(text))

        is_pair = (not isinstance(x, str) and not (is_pretokenized and isinstance(x[0], str)) for x in inputs)
        rows = (map(encode, x if pair else [x]) for x, pair in zip(inputs, is_pair, strict=True))
        encodings = [self.backend.post_process(*row, add_special_tokens=add_special_tokens) for row in rows]
        if padding := self.backend.padding:  # each is truncated, and padded as if it were alone
            options = {key: padding[key] for key in ("direction", "pad_id", "pad_type_id", "pad_token")}
            length = padding["length"] or max(map(len, encodings))
            for encoding in encodings:
                encoding.pad(length, **options)
        return encodings


class _Answer(str):
    ids: list[int]  # of the whole reply


class KimiK3Tokenizer(SavedWithCode, TokenizersBackend):
    """Byte-level BPE with K3's chat format. It never adds a BOS or EOS token.

    Special spellings become special tokens, unless `split_special_tokens` is set or they are a chat's text.

    Args:
        vocab_file: A `tiktoken.model` of any size. The 256 ids that follow its ranks are the special tokens.
        added_tokens_decoder: The names of the special ids. By default the release's, at the same offsets.
        thinking_efforts: The levels that the model knows. By default K3's, or beside K3.1's config also "medium".
    """

    vocab_files_names = {"vocab_file": _VOCAB_FILE}
    model_input_names = ["input_ids", "attention_mask"]

    def __init__(
        self,
        vocab_file: str | os.PathLike[str] | None = None,
        added_tokens_decoder: dict[int, AddedToken] | None = None,
        **kwargs: Any,
    ) -> None:
        if vocab_file is None:
            raise ValueError(f"There is no {_VOCAB_FILE} in {kwargs.get('name_or_path') or 'the arguments'}.")
        backend = read_bpe(vocab_file)
        special_range = range(ranks := backend.get_vocab_size(), ranks + NUM_SPECIAL_IDS)
        named = added_tokens_decoder or _release_specials(special_range)
        _check_specials(named, special_range)
        add_special_ids(backend, named, reserved_are_special=False)
        self._vocabulary = Vocabulary(backend)

        settings = _ROLES | kwargs
        if not settings.get("extra_special_tokens"):
            roles = {str(settings[role]) for role in _ROLES}
            others = [token.content for token in named.values() if token.special and token.content not in roles]
            settings["extra_special_tokens"] = settings.pop("additional_special_tokens", others)
        settings |= {"chat_template": CHAT_TEMPLATE, "response_template": RESPONSE_TEMPLATE}
        super().__init__(tokenizer_object=backend, added_tokens_decoder=named, **settings)
        self.thinking_efforts = tuple(kwargs.get("thinking_efforts", K3_EFFORTS))
        self.image_token, self.image_token_id = MEDIA_PAD, self._vocabulary.special_ids[MEDIA_PAD]

    @classmethod
    def convert_to_native_format(cls, trust_remote_code: bool = False, **kwargs: Any) -> dict[str, Any]:
        return {key: value for key, value in kwargs.items() if key != "tokenizer_file"}  # the ranks decide

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Self:
        """Loads the tokenizer, with the end of a message as its `eos_token`.

        Trainers and servers stop at that token, and no reply ends at the release's, `[EOS]`.
        """
        tokenizer = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        if "eos_token" not in kwargs and tokenizer.eos_token == _END_OF_TEXT:
            tokenizer.eos_token = END_OF_MESSAGE
            tokenizer.extra_special_tokens = list(dict.fromkeys([*tokenizer.extra_special_tokens, _END_OF_TEXT]))
        config = Source.of(pretrained_model_name_or_path, kwargs).find(CONFIG_NAME)
        if config is not None and "thinking_efforts" not in tokenizer.init_kwargs:
            settings = read_json_object(config)
            if (settings.get("text_config") or settings).get("dsa_config"):
                tokenizer.thinking_efforts = tokenizer.init_kwargs["thinking_efforts"] = K31_EFFORTS
        return tokenizer

    @property
    def vocab_size(self) -> int:
        return self._vocabulary.special_range.stop

    def add_tokens(self, new_tokens: Any, special_tokens: bool = False) -> int:
        added = super().add_tokens(new_tokens, special_tokens)
        self._vocabulary.follow(self.backend_tokenizer)
        return added

    @Tokenizing.encode
    def _encode_by_segments(
        self, stock: MethodType, text: Any, text_pair: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        plain = self.split_special_tokens if (given := kwargs.get("split_special_tokens")) is None else given
        strings = (x for x in tree_leaves([text, text_pair]) if isinstance(x, str))
        if not plain and not any(hasattr(x, "segments") or len(x) > RUN_LENGTH or well_formed(x) != x for x in strings):
            return stock(text, text_pair, *args, **kwargs)
        twin = with_backend(self, _BySegments(self.backend_tokenizer, self._vocabulary, plain))
        return stock.__func__(twin, text, text_pair, *args, **kwargs)

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self.decode(self.convert_tokens_to_ids(tokens))

    def apply_chat_template(  # type: ignore[override]
        self,
        conversation: Sequence[Any],
        tools: Sequence[Any] | None = None,
        *,
        chat_template: str | None = None,
        tokenize: bool = True,
        return_dict: bool = True,
        return_tensors: str | None = None,
        image_prompts: Sequence[str] | Sequence[Sequence[str]] | None = None,
        tokenizer_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Encodes a conversation, or a batch of them. Text in a message never becomes a control token.

        Besides transformers' usual options, this takes `thinking` (or `enable_thinking`), `thinking_effort`
        (or `reasoning_effort`), `tool_choice`, `response_format` and `response_schema`. `add_generation_prompt` is on
        by default, unless the last message is the assistant's. `image_prompts` holds a finished image block for each
        image part, in prompt order; `KimiK3Processor` makes them from the images.
        """
        check_chat_template(chat_template or self.chat_template)
        kwargs = {"tools": tools, **kwargs, **(tokenizer_kwargs or {})}
        chat_options, batch_options = ChatOptions.pop_from(kwargs, self.thinking_efforts), BatchOptions.pop_from(kwargs)
        batch_options.check_output(tokenize and return_dict)
        refuse_others(kwargs)

        conversations, is_batch = split_batch(conversation)
        prompts = [render_chat(messages, chat_options) for messages in conversations]
        if image_prompts is not None:
            prompts = _insert_image_prompts(prompts, image_prompts)
        if not tokenize:
            texts = [SegmentedText(prompt) for prompt in prompts]
            return texts if is_batch else texts[0]

        rows = encode_prompts(self, self._vocabulary, prompts, batch_options)
        if not is_batch and return_tensors is None:
            rows = {key: values[0] for key, values in rows.items()}
        encoding = BatchEncoding(rows, tensor_type=return_tensors)
        return encoding if return_dict else encoding["input_ids"]

    def parse_response(
        self, response: Any, schema: dict[str, Any] | None = None, *, prefix: Any = None, tools: Any = None
    ) -> Any:
        """Reads a reply, or a batch of them, into a message with `reasoning_content`, `content` and `tool_calls`.

        Prefer ids to text, in which a marker cannot be told from its spelling. `prefix` is the prompt, which says
        whether the reply starts as reasoning. `tools` is not needed, as each argument carries its type.
        """
        if schema is not None and schema != RESPONSE_TEMPLATE:
            return super().parse_response(response, schema, prefix=prefix, tools=tools)
        replies, is_batch = self._id_rows(response)
        prompts, _ = self._id_rows([] if prefix is None else prefix)
        if len(replies) % len(prompts):
            raise ValueError(f"{len(replies)} replies cannot be shared out among {len(prompts)} prompts in `prefix`.")
        messages = []
        given = response if is_batch else [response]
        for row, reply in enumerate(replies):
            parser = ReplyParser(self._vocabulary, prompts[row * len(prompts) // len(replies)])
            ending = getattr(given[row], "ending", None)
            parser.feed([*reply, *(ending or ())])
            messages.append(parser.message(has_its_end=ending is not None or not isinstance(given[row], str)))
        return messages if is_batch else messages[0]

    def batch_decode(self, sequences: Any, skip_special_tokens: bool = False, *args: Any, **kwargs: Any) -> list[str]:
        """With `skip_special_tokens`, a row that is a reply alone gives its answer, without reasoning or tags.

        That is how scripts and reward functions read one. `parse_response` still finds all of it in such a string.
        """
        texts = super().batch_decode(sequences, skip_special_tokens, *args, **kwargs)
        for index, ids in enumerate(to_py_obj(sequences) if skip_special_tokens else ()):
            is_reply = CLOSE in texts[index] and f"{OPEN}message" not in texts[index]
            if is_reply and isinstance(ids, list) and self._vocabulary.special_ids[CLOSE] in ids:
                texts[index] = _Answer(self.parse_response(ids)["content"])
                texts[index].ids = ids
        return texts

    def reply_streamer(self, on_text: Callable[[str, str], object]) -> ReplyStreamer:
        """Makes a `streamer` for `generate` that calls `on_text(channel, text)`, for "reasoning" and "content"."""
        return ReplyStreamer(self._vocabulary, on_text)

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str, ...]:
        path = Path(save_directory, f"{filename_prefix}-{_VOCAB_FILE}" if filename_prefix else _VOCAB_FILE)
        unlink_links(path.parent, [path.name])
        self._vocabulary.write(path)
        return (str(path),)

    def _write_files(self, folder: Path) -> list[Path]:
        tokens = {index: x for index, x in self.added_tokens_decoder.items() if x.content != reserved_name(index)}
        settings = {
            "added_tokens_decoder": {index: token.__getstate__() for index, token in tokens.items()},
            "additional_special_tokens": self.extra_special_tokens,
            **self.special_tokens_map,
            "clean_up_tokenization_spaces": self.clean_up_tokenization_spaces,
            "model_max_length": self.model_max_length,
            **{key: getattr(self, key) for key in _OPTIONAL_SETTINGS if key in self.init_kwargs},
            "tokenizer_class": type(self).__name__,
            "auto_map": {"AutoTokenizer": [write_remote_code(type(self), folder), None]},
        }
        return [*map(Path, self.save_vocabulary(str(folder))), write_json(folder / "tokenizer_config.json", settings)]

    @Tokenizing.decode
    def _decode_or_refuse(
        self,
        stock: Stock,
        token_ids: int | list[int],
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
        **kwargs: Any,
    ) -> str:
        """Decodes by our vocabulary. The backend would drop an id that it lacks, and take an added word for bytes."""
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        skipped = set(self.all_special_ids) if skip_special_tokens else set()
        text = "".join(segment.text for segment in self._vocabulary.decode(i for i in ids if i not in skipped))
        if clean_up_tokenization_spaces is None:
            clean_up_tokenization_spaces = self.clean_up_tokenization_spaces
        return self.clean_up_tokenization(text) if clean_up_tokenization_spaces else text

    def _id_rows(self, value: Any) -> tuple[list[list[int]], bool]:
        """Gives rows of ids from text, ids or a batch of either, and whether it was a batch."""
        value = getattr(value, "ids", value) if isinstance(value, str) else value
        if isinstance(value, str):  # markers first, so that the cutting of long text cannot break one
            return [self._vocabulary.encode(self._vocabulary.isolate_specials(segments_of(value)))], False
        if not (isinstance(value, list | tuple) and value and isinstance(value[0], str)):
            value = to_py_obj(value)
        if value and not isinstance(value[0], int):
            return [self._id_rows(row)[0][0] for row in value], True
        return [list(value)], False


def _release_specials(special_range: range) -> dict[int, AddedToken]:
    return {
        special_range[offset]: AddedToken(name, normalized=False, special=name not in _TAG_MARKERS)
        for offset, name in _RELEASE_SPECIALS.items()
    }


def _check_specials(named: dict[int, AddedToken], special_range: range) -> None:
    ids = {token.content: index for index, token in named.items()}
    for marker in (*_TAG_MARKERS, END_OF_MESSAGE, MEDIA_BEGIN, MEDIA_CONTENT, MEDIA_END, MEDIA_PAD):
        if marker not in ids:
            raise ValueError(f"tokenizer_config.json does not name {marker}, so it is not Kimi K3's.")
    first = special_range.start
    for name in _RELEASE_SPECIALS.values():
        if ids.get(name, first) not in special_range:
            raise ValueError(
                f"tokenizer_config.json gives {name} the id {ids[name]}, but {_VOCAB_FILE} has {first} ranks. "
                "The vocabulary is truncated, or the two files do not belong together."
            )


def _insert_image_prompts(prompts: list[list[Segment]], image_prompts: Sequence[Any]) -> list[list[Segment]]:
    if isinstance(image_prompts, str):
        raise ValueError("`image_prompts` must be a list of strings, one for each image part.")
    blocks = [block for item in image_prompts for block in ([item] if isinstance(item, str) else item)]
    num_parts = sum(segment.image_part is not None for prompt in prompts for segment in prompt)
    if num_parts != len(blocks):
        raise ValueError(f"The messages have {num_parts} image parts, but `image_prompts` has {len(blocks)} entries.")
    remaining = iter(blocks)
    return [
        [segment if segment.image_part is None else Segment(next(remaining), control=True) for segment in prompt]
        for prompt in prompts
    ]
