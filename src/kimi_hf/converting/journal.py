"""What an unfinished conversion leaves beside its shards, so that the same command carries on and no other does."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..checkpoint.json_files import read_json_object, write_json_object
from ..checkpoint.staged_folder import flush
from ..formats.merging import Tally

JOURNAL = ".kimi-hf-conversion.json"
_VERSION = "1"  # of the journal, and of what a job writes
_SAMPLE_BYTES = 1 << 20


class Journal:
    def __init__(self, stage: Path, job: Mapping[str, str | None]) -> None:
        """`job` has all that the output depends on, under names that the user knows."""
        self._path, job = stage / JOURNAL, {"version of kimi-hf": _VERSION, **job}
        self._record: dict[str, Any] = {"job": job, "shards": {}}
        if self._path.is_file():
            self._record = read_json_object(self._path)
        for key in (key for key in job if self._record.get("job", {}).get(key) != job[key]):
            raise ValueError(
                f"{stage.parent} holds an unfinished conversion with another {key}. "
                f"Run the same command to finish it, or delete {stage} to start again"
            )
        self._shards = self._record["shards"]

    def tallies_of(self, shard: Path) -> dict[str, Tally] | None:
        """Gives a shard's tallies, or None unless the shard has been written and is still there."""
        entry = self._shards.get(shard.name)
        if entry is None or not shard.is_file() or shard.stat().st_size != entry["bytes"]:
            return None
        return {kind: Tally(**tally) for kind, tally in entry["tallies"].items()}

    def add(self, shard: Path, tallies: Mapping[str, Tally]) -> None:
        described = {kind: asdict(tally) for kind, tally in tallies.items()}
        self._shards[shard.name] = {"bytes": shard.stat().st_size, "tallies": described}
        with replacing(self._path) as path:
            write_json_object(path, self._record)


def is_record_of(folder: Path, job: Mapping[str, str | None]) -> bool:
    recorded = read_json_object(folder / JOURNAL).get("job", {})
    return all(recorded.get(key) == value for key, value in job.items())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` once it is on the disk."""
    partial = path.with_name(f"{path.name}.part")
    partial.unlink(missing_ok=True)
    try:
        yield partial
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def fingerprint(files: Iterable[Path]) -> str:
    """Hashes files by name, size, time and last bytes. Reading terabytes would take as long as converting them."""
    digest = hashlib.sha256()
    for path in files:
        status = path.stat()
        digest.update(repr((path.name, status.st_size, status.st_mtime_ns)).encode())
        with open(path, "rb") as file:
            file.seek(max(0, status.st_size - _SAMPLE_BYTES))
            digest.update(file.read())
    return digest.hexdigest()
