"""Accounts for all that a record holds. What training does not read is harmless, named by the user, or refused."""

import datetime
import numbers
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ..processing.requests import LOSS_KEYS, REASONING_KEYS, check_depth
from .records import (
    MEDIA_KINDS,
    MOVED_COLUMNS,
    OPTION_COLUMNS,
    Message,
    has_answer,
    is_learnt,
    is_plain_text,
    kind_of,
    parts_of,
    typed,
)

READ_COLUMNS = ("messages", "chat_template_kwargs", *OPTION_COLUMNS, *MOVED_COLUMNS)
_NAMING_KEYS = ("name", "tool", "tool_name", "tool_call_id", "id")  # of a message. They match results to calls.
_ABOUT_A_SOURCE = ("path", "sampling_rate", "format", "detail")
# These patterns match a key's words, in lower case and joined by underscores.
_HARMLESS = re.compile(
    r"(?:.*_)?(?:u?u?id|idx|index|hash|sha\d*|md5|score|rating|reward|count|tokens|length|date|time|timestamp)s?|"
    r"(?:created|updated)(?:_at)?|(?:finish|stop)_reason|(?:score|rating|reward)_(?:chosen|rejected)|"
    r"(?!.*(?:image|img|photo|picture|video|audio))(?:.*_)?"
    r"(?:source|origin|dataset|subset|split|url|licen[cs]e|model|version)s?(?:_name|_file)?"
)
_STEERS_THE_LOSS = re.compile(r"(?:.*_)?(?:weight|loss|mask|masked|label|kto)s?(?:_.*)?")
_DISAPPROVES = re.compile(r"(?:.*_)?(?:bad|wrong|incorrect|negative|rejected|unsafe|toxic|skip|exclude)(?:_.*)?")
_APPROVES = re.compile(
    r"(?:.*_)?(?:good|correct|right|valid|safe|pass|passed|success|successful|solved|resolved|verified|accepted|"
    r"desirable|preferred|train|keep)"
)
_PREFERENCE = re.compile(r"(?:.*_)?(?:chosen|rejected)(?:_.*)?")
_VERDICTS = ("label", "kto_tag")
_SENTENCE = re.compile(r"\n|(?:\S+ ){3}.*[.?!]$|[。？！]")
_MEDIA_FILE = re.compile(r"(?i)^data:|\.(?:png|jpe?g|gif|webp|bmp|tiff?|mp[34]|mov|mkv|webm|avi|wav|flac|ogg)(?:\?|$)")
_LONGEST_LABEL = 100  # bytes
_SHORTEST_QUOTE = 16  # characters. A shorter text could stand inside a message by chance.


def refuse_preferences(columns: Mapping[str, Any]) -> None:
    """Refuses preference data, since supervised training would teach bad answers too, or drop the comparison."""
    for key, value in columns.items():
        compares = isinstance(value := typed(value), str | list | Mapping) and not _HARMLESS.fullmatch(_words(key))
        if compares and value and _PREFERENCE.fullmatch(_words(key)):
            raise ValueError(
                f"The record has `{key}`, so it is preference data, which supervised training cannot learn from. "
                "Use --method dpo, or TRL's DPOTrainer."
            )
        if _words(key) in _VERDICTS and isinstance(value, numbers.Real) and value <= 0 and "text" not in columns:
            raise ValueError(
                f"The record's `{key}` is {value}, so it is KTO data, and its bad answer would be taught. "
                "Use --method kto or TRL's KTOTrainer, or keep only the good answers."
            )


def accounted(record: Mapping[str, Any], ignored: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    """Takes a record in our layout. Returns it with the harmless keys, and the names of all that is not read."""
    messages = [] if is_plain_text(record) else record["messages"]
    audit = _Audit(record, [message for message in messages if isinstance(message, Mapping)], ignored)
    read = [key for key in READ_COLUMNS if key != "thinking" or isinstance(record.get(key), int)]  # as a switch
    kept = audit.sift(record, read if messages else ("text",), nested=False)
    if messages:
        kept["messages"] = [audit.message(x) if isinstance(x, Mapping) else x for x in messages]
    if refused := list(dict.fromkeys(audit.refused))[:10]:
        names = ", ".join(f"`{name:.60}`" for name in refused)
        raise ValueError(
            f"The record has {names}, which training would leave out. Put it into the conversation, remove it, or "
            "name it in `--ignore_columns`."
        )
    return kept, audit.left_out


class _Audit:
    def __init__(self, record: Mapping[str, Any], messages: list[Any], ignored: Collection[str]) -> None:
        self.refused: list[str] = []
        self.left_out: list[str] = []
        self._ignored, self._is_chat = ignored, bool(messages)
        self._said = [text.strip() for message in messages for text in _texts_of(message)]
        self._said += [text.strip()] if isinstance(text := record.get("system" if messages else "text"), str) else []
        in_parts = any(kind_of(part) for message in messages for part in parts_of(message))
        self._has_media = in_parts or any(f"{kind}{s}" in record for kind in MEDIA_KINDS for s in ("", "s"))

    def sift(self, fields: Mapping[str, Any], read: Collection[str], nested: bool = True) -> dict[str, Any]:
        """Returns the fields that are read. A record also keeps its harmless ones, and a message does not."""
        kept = {}
        for key, value in fields.items():
            if key in read:
                kept[key] = value
                continue
            check_depth(value)
            if not (leaves := list(_leaves(value, (_words(key),)))):
                continue
            self.left_out.append(key)
            if str(key).lower() in self._ignored:
                continue
            if all(self._is_harmless(*leaf, nested) for leaf in leaves):
                kept |= {} if nested else {key: value}
            elif not all(self._is_repeated(leaf) for leaf, _ in leaves):
                self.refused.append(str(key))
        return kept

    def message(self, message: Mapping[str, Any]) -> Message:
        read = ["role", "content", *_labels(message, (*LOSS_KEYS, *_NAMING_KEYS))]
        if message.get("role") == "assistant":
            if is_learnt(message) and not has_answer(message):
                return dict(message)  # `messages_of` says what it lacks
            read += [*_first_given(message, REASONING_KEYS), *_first_given(message, ("tool_calls", "function_call"))]
            read += _first_given(message, ("content", "refusal"))
        elif message.get("role") in ("system", "developer"):
            read.append("tools")
        kept = self.sift(message, read)
        for key, check in (("content", self._part), ("tool_calls", self._call)):
            if isinstance(items := kept.get(key), list | tuple):
                kept[key] = [check(item) if isinstance(item, Mapping) else item for item in items]
        if isinstance(kept.get("function_call"), Mapping):
            kept["function_call"] = self.sift(kept["function_call"], ("name", "arguments"))
        return kept

    def _part(self, part: Mapping[str, Any]) -> dict[str, Any]:
        if (kind := kind_of(part)) is None:
            return self.sift(part, ("text", *_labels(part, ("type",))))
        keys = kind, f"{kind}_url", f"input_{kind}", "url", "path", "base64", "bytes"  # in the processor's order
        kept = self.sift(part, (*(holders := _first_given(part, keys)), *_labels(part, ("type", "index", "detail"))))
        for key in holders:
            if isinstance(source := kept[key], Mapping):
                read = _first_given(source, ("array", "url", "data", "bytes", "path"))
                kept[key] = self.sift(source, (*read, *_labels(source, _ABOUT_A_SOURCE)))
        return kept

    def _call(self, call: Mapping[str, Any]) -> dict[str, Any]:
        labels = _labels(call, ("id", "type", "index"))
        if not isinstance(function := call.get("function"), Mapping):
            return self.sift(call, ("name", "arguments", *labels))
        return self.sift(call, ("function", *labels)) | {"function": self.sift(function, ("name", "arguments"))}

    def _is_harmless(self, value: Any, path: tuple[str, ...], nested: bool) -> bool:
        """Says whether training may ignore a value. `path` has the keys that lead to it, and "" for each list."""
        named, value = any(_HARMLESS.fullmatch(key) for key in path), typed(value)
        if _STEERS_THE_LOSS.fullmatch(path[0]) and not _HARMLESS.fullmatch(path[0]):
            return self._is_chat and not nested and path[-1] in _VERDICTS and isinstance(value, int) and value == 1
        disapproves = any(_DISAPPROVES.fullmatch(key) for key in path)
        if isinstance(value, bool):  # it may be a verdict on the answer
            return value and not nested and not disapproves
        number = value if isinstance(value, numbers.Real) else None
        is_against = (number == 1 and disapproves) or (number == 0 and _APPROVES.fullmatch(path[-1]))
        if is_against and not _HARMLESS.fullmatch(path[-1]):  # such a verdict, as a number
            return False
        if isinstance(value, numbers.Number | datetime.date):  # a list of numbers may be a mask, a box or a sound
            return named or not (nested or "" in path)
        if not (named and isinstance(value, str)):
            return False
        return _is_label(value) and (self._has_media or not _MEDIA_FILE.search(value))

    def _is_repeated(self, value: Any) -> bool:
        """Says whether the messages have this text too. Many data sets repeat a question or a turn in a column."""
        if not isinstance(value, str):
            return False
        text = value.strip()
        return any(text in said if len(text) >= _SHORTEST_QUOTE else text == said for said in self._said)


def _texts_of(message: Message) -> list[str]:
    texts = [message.get("content"), *(part.get("text") for part in parts_of(message) if not kind_of(part))]
    if message.get("role") == "assistant":
        texts += [message[key] for key in _first_given(message, REASONING_KEYS)]
    return [text for text in texts if isinstance(text, str)]


def _first_given(fields: Mapping[str, Any], keys: Collection[str]) -> list[str]:
    """Gives the first of several spellings that has a value, in a list, since only that one is read."""
    return [key for key in keys if not _is_empty(fields.get(key))][:1]


def _labels(fields: Mapping[str, Any], keys: Collection[str]) -> list[str]:
    """Gives those of the keys that hold a short label. They are not in the prompt, so they may hold no passage."""
    return [
        key
        for key in keys
        if key in fields and not isinstance(fields[key], list | Mapping) and _is_label(str(fields[key]))
    ]


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[Any, tuple[str, ...]]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, (*path, _words(key)))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item, (*path, ""))
    elif not _is_empty(value):
        yield value, path


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | tuple | Mapping) and not value)


def _words(key: Any) -> str:
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key)))).lower() or "_"


def _is_label(text: str) -> bool:
    """Says whether a text is an id, a name or a URL, and not a passage."""
    is_short = len(text.encode(errors="replace")) <= _LONGEST_LABEL and not _SENTENCE.search(text)
    return is_short or re.fullmatch(r"[!-~]+", text) is not None
