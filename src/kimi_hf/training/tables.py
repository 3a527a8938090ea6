"""Opens a file, a folder or a data set on the Hub as tables that stay on disk."""

import csv
import dataclasses
import glob
import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ..processing.table_rows import as_written
from .records import Cell

RUN_RECORD = "run_settings.json"  # marks a run's folder, whose files are no data
_SPREADSHEETS = (".csv", ".tsv")
_JSON_LINES, _PLAIN = (".jsonl", ".ndjson"), ".txt"
_TEXT, _BINARY = (*_JSON_LINES, ".json", *_SPREADSHEETS, _PLAIN), (".parquet", ".arrow")
_COMPRESSED, _WORKBOOKS = (".gz", ".bz2", ".xz", ".zst", ".zip"), (".xlsx", ".xls", ".ods")
_NOT_DATA = re.compile(r"(dataset_(infos?|dict)|state)\.json|\..*|__.*")
_SPLITS = {"train": "train(ing)?", "validation": "val|valid|validation|dev|eval", "test": "test"}
_HUB_NAME = re.compile(r"(?P<name>[\w.-]+/[\w.-]+)(?::(?P<subset>[\w.-]+))?")
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have a byte order mark in the middle
_CHUNK = 1 << 20  # characters


@dataclasses.dataclass
class Table:
    name: str
    rows: Any  # a `datasets.Dataset` in Arrow's format
    folder: Path | None  # that its media's paths start from
    is_text: bool = False  # whether each row is a record's line and its JSON

    def place(self, index: int) -> str:
        if self.is_text:
            return f"{self.name}:{self.rows[index]['line'][0]}"
        return f"{self.name}, row {index + 1}"

    def record(self, index: int, lenient: bool) -> Any:
        (row,) = self.rows[index].to_pylist()
        if not self.is_text:  # the processor opens media, within its limits and the folder
            record = as_written(row, self.rows.features, keep_gaps=lenient)
        elif self.name.lower().endswith(_SPREADSHEETS):
            record = {name: Cell(text) for name, text in json.loads(row["json"]).items()}
        else:
            try:
                record = json.loads(row["json"], object_pairs_hook=None if lenient else unique_keys)
            except json.JSONDecodeError as error:
                raise ValueError(f"Not valid JSON. {error.msg.removesuffix(' at')}.") from None
            except RecursionError:
                raise ValueError("The record is nested too deeply.") from None
        if Path(self.name).stem == "metadata" and isinstance(record, dict) and "file_name" in record:
            record["image"] = record.pop("file_name")
        return record


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Makes a JSON object, and refuses a key with two values, of which Python would keep the last alone."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) is not value and fields[key] != value:
            raise ValueError(f"`{key}` is given twice.")
    return fields


@contextmanager
def _without_logs(datasets: Any) -> Iterator[None]:
    """Silences `datasets`, which logs a file's name with any escape codes before it raises the same error."""
    level = datasets.logging.get_verbosity()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        yield
    finally:
        datasets.logging.set_verbosity(level)


def open_tables(name: str | os.PathLike[str], split: str, keeps_broken_lines: bool = False) -> list[Table]:
    """Opens the data's tables. `split` is "train" or "validation", for a folder or a data set that has several.

    With `keeps_broken_lines`, a line of a JSONL file that is no JSON is a bad record, and the file is read on.
    """
    try:
        import datasets
    except ImportError:
        raise ImportError("Reading data needs `datasets`: pip install 'kimi-hf[train]'") from None

    if (hub := _on_hub(name)) is not None:
        splits = datasets.load_dataset(hub["name"], hub["subset"])
        found = _chosen_split({key: [key] for key in splits}, split, str(name))
        return [Table(f"{name} ({key})", splits[key].with_format("arrow"), None) for key in found]
    tables = []
    for file in data_files(Path(name), split):
        if file.suffix.lower() in (*_COMPRESSED, *_WORKBOOKS):
            advice = "Unpack it" if file.suffix.lower() in _COMPRESSED else "Save it as CSV"
            raise ValueError(f"{file} cannot be read as it is. {advice}.")
        try:
            if file.suffix.lower() == ".arrow":
                rows = datasets.Dataset.from_file(str(file))
            elif file.suffix.lower() == ".parquet":
                with _without_logs(datasets):
                    rows = datasets.Dataset.from_parquet(glob.escape(os.path.abspath(file)))
            elif next(_numbered(file, keeps_broken_lines), None) is not None:
                columns = datasets.Features({"line": datasets.Value("int64"), "json": datasets.Value("large_string")})
                options = {
                    "gen_kwargs": {"path": str(file), "keeps_broken_lines": keeps_broken_lines},
                    "fingerprint": f"kimi-hf-3-{int(keeps_broken_lines)}-{digest_of(file)[:32]}{file.suffix}",
                }
                rows = datasets.Dataset.from_generator(_as_rows, columns, **options)
            else:
                continue
        except (datasets.exceptions.DatasetGenerationError, ValueError) as error:
            cause = error.__cause__ or error
            raise ValueError(
                f"{cause}" if str(cause).startswith(str(file)) else f"{file} cannot be read: {cause}"
            ) from None
        folder = Path(os.path.abspath(file)).parent
        tables.append(Table(str(file), rows.with_format("arrow"), folder, file.suffix.lower() not in _BINARY))
    return tables


def fingerprint(name: str) -> str:
    """Gives a text that changes whenever the training data does."""
    if _on_hub(name) is not None:
        parts = [os.path.dirname(x["filename"]) for table in open_tables(name, "train") for x in table.rows.cache_files]
        return f"{name} {[Path(part).name for part in parts[:1]]}"  # its cache is named after its commit
    digests = [digest_of(file) for file in data_files(Path(name), "train")]
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


def _on_hub(name: str | os.PathLike[str]) -> re.Match[str] | None:
    path = Path(name)
    is_local = not isinstance(name, str) or path.parent.exists() or path.suffix.lower() in (*_TEXT, *_BINARY)
    return None if is_local else _HUB_NAME.fullmatch(str(name))


def digest_of(file: Path) -> str:
    with file.open("rb") as data:
        return hashlib.file_digest(data, "sha256").hexdigest()


def data_files(path: Path, split: str) -> list[Path]:
    if not path.is_dir():
        if not path.is_file():
            raise FileNotFoundError(f"There is no file or folder {path}")
        return [path]
    groups: dict[str, list[Path]] = {}
    runs = [file.parent for file in path.rglob(RUN_RECORD) if file.parent != path]
    files = []
    for file in sorted(path.rglob("*")):
        hidden = any(_NOT_DATA.fullmatch(part) for part in file.relative_to(path).parts)
        hidden = hidden or file.name.startswith("cache-") or any(map(file.is_relative_to, runs))
        # Compressed data is to be refused, and not passed over, unless it lies there unpacked too.
        is_packed = file.suffix.lower() in _COMPRESSED and not file.with_suffix("").exists()
        kind = file.with_suffix("").suffix if is_packed else file.suffix
        if kind.lower() in (*_TEXT, *_BINARY) and file.is_file() and not hidden:
            files.append(file)
    # Beside other data, a text file is a note or a licence.
    for file in [file for file in files if file.suffix.lower() != _PLAIN] or files:
        within = str(file.relative_to(path))
        named = (key for key, word in _SPLITS.items() if re.search(rf"(?i)(?<![a-z])({word})(?![a-z])", within))
        groups.setdefault(next(named, ""), []).append(file)
    if not groups:
        raise ValueError(f"{path} has no file that ends in {', '.join((*_TEXT, *_BINARY))}.")
    return _chosen_split(groups, split, str(path))


def _chosen_split(groups: dict[str, list[Any]], split: str, name: str) -> list[Any]:
    if "" in groups and len(groups) > 1:
        raise ValueError(
            f"{name} has files for {max(groups)}, and {groups[''][0]}, whose name says nothing. Name a file."
        )
    for key in (split, *(["test"] if split != "train" else []), ""):
        if key in groups:
            return groups[key]
    raise ValueError(f"{name} has no {split} split, only {', '.join(groups)}.")


def _as_rows(path: str, keeps_broken_lines: bool) -> Iterator[dict[str, Any]]:
    """Yields each record's line and its JSON as text, since a table's columns would have to suit every record."""
    return ({"line": line, "json": text} for line, text in _numbered(Path(path), keeps_broken_lines))


def _numbered(path: Path, keeps_broken_lines: bool) -> Iterator[tuple[int, str]]:
    """Yields each record's first line, and its JSON."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))  # PowerShell writes UTF-16
    try:
        with path.open(encoding=encoding) as text:
            if (suffix := path.suffix.lower()) == _PLAIN:
                lines = ((line, row.rstrip("\n")) for line, row in enumerate(text, 1) if row.strip())
                yield from ((line, json.dumps({"text": row})) for line, row in lines)
            elif suffix in _SPREADSHEETS:
                yield from _csv_records(text, path)
            else:
                yield from _json_records(text, path, keeps_broken_lines and suffix in _JSON_LINES)
    except UnicodeDecodeError as error:
        with path.open(encoding=encoding, errors="replace") as text:
            line = next(number for number, row in enumerate(text, 1) if "\ufffd" in row)
        raise ValueError(f"{path}:{line}: The text is not {error.encoding.upper()}. Save the file as UTF-8.") from None


def _csv_records(file: IO[str], path: Path) -> Iterator[tuple[int, str]]:
    """Yields each row's line and JSON. Every cell stays text: pandas would turn "007" into 7, and "None" into a gap."""
    csv.field_size_limit(2**31 - 1)
    first = next((row for row in file if row.strip()), "")
    file.seek(0)
    delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    with suppress(csv.Error):  # there is one column
        delimiter = csv.Sniffer().sniff(first, ",;\t").delimiter if delimiter not in first else delimiter
    spaced = f"{delimiter} " in first  # otherwise a cell's first space is its own
    rows = csv.reader(file, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    heading: list[str] = []
    line = 1
    try:
        for row in rows:
            if heading and any(cell.strip() for cell in row[len(heading) :]):
                advice = "Put text in quotes, and remove any lines above the heading"
                raise csv.Error(f"The row has {len(row)} cells, and the heading {len(heading)}. {advice}")
            if heading and any(cell.strip() for cell in row):
                yield line, json.dumps(dict(zip(heading, row, strict=False)))
            elif any(cell.strip() for cell in row) and row[0] != "sep=":  # with which Excel is told the separator
                if len(names := [name for name in row if name]) > len(set(names)):
                    raise csv.Error("The heading names a column twice")
                heading = [name or f"column {place}" for place, name in enumerate(row, 1)]
            line = rows.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}:{line}: {error}.") from None


def _json_records(file: IO[str], path: Path, keeps_broken_lines: bool) -> Iterator[tuple[int, str]]:
    """Yields each record's first line and its JSON. Values may span lines, and an array stands for its items."""
    text, at, line, first = "", 0, 1, 1  # `line` is that of `at`, and `first` that of the latest record
    ended, in_array, decoder = False, False, json.JSONDecoder()

    def read_on() -> bool:
        nonlocal text, at, ended
        more = file.read(max(_CHUNK, len(text) - at))
        text, at, ended = text[at:] + more, 0, not more
        return not ended

    def next_character() -> str:
        nonlocal at, line
        while True:
            start, at = at, _SPACE.match(text, at).end()  # type: ignore[union-attr]
            line += text.count("\n", start, at)
            if at < len(text) or not read_on():
                return text[at : at + 1]

    while character := next_character():
        if character == "[]"[in_array]:
            at, in_array = at + 1, not in_array
            continue
        try:
            end = decoder.raw_decode(text, at)[1]
        except json.JSONDecodeError as error:
            if not ended and (error.msg.startswith("Unterminated") or error.pos > len(text) - 16):  # by the chunk's end
                read_on()
                continue
            if in_array or not keeps_broken_lines:
                where = line + text.count("\n", at, error.pos)
                raise ValueError(
                    f"{path}:{line}: Not valid JSON. {error.msg.removesuffix(' at')} on line {where}."
                ) from None
            while text.find("\n", at) < 0 and read_on():
                pass
            end = found if (found := text.find("\n", at)) >= 0 else len(text)
        except RecursionError:
            raise ValueError(f"{path}:{line}: The record is nested too deeply.") from None
        first, record = line, text[at:end]
        at, line = end, line + record.count("\n")
        if in_array and (after := next_character()) != "]":
            if after != ",":
                raise ValueError(f"{path}:{first}: Not valid JSON. Expecting ',' or ']' on line {line}.")
            at += 1
        yield first, record
    if in_array:
        raise ValueError(f"{path}:{first}: The file ends inside its array.")
