"""Plans a conversion from the headers, and then writes it a shard at a time."""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor
from transformers.utils import CONFIG_NAME

from ..checkpoint.adapter_base import check_base, describe_base
from ..checkpoint.files import Source, weights_stem
from ..checkpoint.pretrained import outline
from ..checkpoint.save import check_no_adapter, is_replaced
from ..checkpoint.staged_folder import check_destination, finish, remove, staged_folder
from ..checkpoint.writing import write_description, write_index, write_shard
from ..formats.merging import Tally, UpdateLost
from ..formats.modelslim import DESCRIPTION_NAME, WEIGHTS_STEM
from ..formats.mxfp4 import mxfp4_settings
from .carried_files import carry_added_tokens, copy_companions, write_config
from .journal import JOURNAL, Journal, fingerprint, is_record_of, replacing
from .recipes import float_type, target_format
from .rewriting import Rewrite
from .saved_adapter import SavedAdapter
from .source_weights import list_weights

_JUDGED_FROM = 1 << 30  # bytes written, from which a merge is known to keep its update or to lose it


class Progress(Protocol):
    def resumed(self, shards: int, size: int) -> None: ...

    def advanced(self, size: int) -> None: ...

    def wrote(self, shard: str) -> None: ...


class Conversion:
    """Everything that the headers can show to be wrong is refused here, before anything is written."""

    def __init__(
        self, source: Path, destination: Path, target: str, shard_bytes: int, adapter: Path | None, overwrite: bool
    ) -> None:
        finish(destination)
        self._finished = (destination / JOURNAL).is_file()  # an earlier run was cut short at its very end
        check_destination(source, destination, overwrite or self._finished)
        check_no_adapter(destination)
        self.source, self.destination, self.target = source, destination, target
        saved = None if adapter is None else SavedAdapter(adapter)
        model, self._checkpoint = outline(source.resolve())
        self._text_config = model.config.get_text_config()

        if adapter is not None:
            record = describe_base(self._checkpoint, self.rotated)
            check_base(record, str(source), Source(str(adapter)).find)
        weights = list_weights(model, self._checkpoint)
        tables = (model.get_input_embeddings(), model.get_output_embeddings())
        names = [f"{name}.weight" for name, module in model.named_modules() if module in tables]
        weights, self._vocab_size = saved.resized(weights, names) if saved else (weights, None)
        self._adapter = adapter
        tied = [name for pair in model.all_tied_weights_keys.items() for name in pair]
        changes = saved.match(weights, tied) if saved else {}
        self.rewrites = [
            Rewrite(x, target_format(target, model, x) or float_type(model, x), changes.get(x.name, ()))
            for x in weights
        ]
        if target == "mxfp4" and not any(rewrite.format for rewrite in self.rewrites):
            raise ValueError(f"{source} has no routed experts, which are all that MXFP4 applies to")
        self._stem = WEIGHTS_STEM if target == "w4a8" else weights_stem(None)
        shards = _in_shards(self.rewrites, shard_bytes)
        self.shards = {f"{self._stem}-{n:05}-of-{len(shards):05}.safetensors": x for n, x in enumerate(shards, 1)}
        self.size = sum(rewrite.size for rewrite in self.rewrites)

        listings = [source / name for name in (CONFIG_NAME, DESCRIPTION_NAME, self._checkpoint.index) if name]
        layout = repr([(name, x[0].weight.name, sum(y.size for y in x)) for name, x in self.shards.items()])
        self._job = {
            "--to": target,
            "source": fingerprint([*filter(Path.exists, listings), *self._checkpoint.shards.values()]),
            "--adapter": fingerprint(saved.files) if saved else None,
            "rounding of merges": "unbiased" if saved else None,
            "--max-shard-size": str(shard_bytes),
            "layout of shards": hashlib.sha256(layout.encode()).hexdigest(),
        }
        if self._finished and not is_record_of(destination, self._job):
            (destination / JOURNAL).unlink()
            self._finished = False
            check_destination(source, destination, overwrite)

    @property
    def rotated(self) -> bool:
        return bool(self._text_config.quarot)

    def run(self, progress: Progress) -> dict[str, Tally]:
        """The tallies, by change of format."""
        if not self._finished:
            with staged_folder(self.destination, is_replaced, resumable=True) as stage:
                self._write(stage, progress)
        # Removed only now, so that a kill while the files are flushed and moved loses nothing.
        journal, tallies = Journal(self.destination, self._job), defaultdict[str, Tally](Tally)
        for name in self.shards:
            for kind, tally in (journal.tallies_of(self.destination / name) or {}).items():
                tallies[kind] += tally
        (self.destination / JOURNAL).unlink()
        return tallies

    def _write(self, stage: Path, progress: Progress) -> None:
        journal = Journal(stage, self._job)
        done = {name: found for name in self.shards if (found := journal.tallies_of(stage / name)) is not None}
        _clear(stage, {JOURNAL, *done})
        progress.resumed(len(done), sum(rewrite.size for name in done for rewrite in self.shards[name]))
        copy_companions(self.source, stage)
        total, adapted = Tally(), 0
        for number, (name, rewrites) in enumerate(self.shards.items(), 1):
            if name not in done:
                done[name] = _write_shard(stage / name, rewrites, progress.advanced)
                journal.add(stage / name, done[name])
                progress.wrote(name)
            total = sum(done[name].values(), total)
            adapted += sum(rewrite.size for rewrite in rewrites if rewrite.changes)
            if adapted >= _JUDGED_FROM or number == len(self.shards):  # early, and not after days
                try:
                    total.check_kept()
                except UpdateLost:
                    remove(stage)
                    raise
        self._write_listings(stage)

    def _write_listings(self, stage: Path) -> None:
        places = {key: name for name, rewrites in self.shards.items() for x in rewrites for key in x.layout}
        write_index(stage, self._stem, places, self.size)
        rotation = self._checkpoint.rotation if self.target == "w4a8" else None
        if self.target == "w4a8":
            forms: Any = {key: rewrite.format for rewrite in self.rewrites for key in rewrite.layout}
            write_description(stage, forms, rotation.read() if rotation else None)
        write_config(self.source, stage, self._quantization(), self.rotated and rotation is None, self._vocab_size)
        if self._adapter is not None:
            carry_added_tokens(self._adapter, stage)

    def _quantization(self) -> dict[str, Any] | None:
        if self.target != "mxfp4":
            return None
        if all(rewrite.weight.format == rewrite.format for rewrite in self.rewrites):
            return self._text_config._quantization
        settings = mxfp4_settings()
        return settings | {"ignore": [*settings["ignore"], "re:.*vis(ion|ual).*"]}  # Dots3-Note's tower has experts too


def _in_shards(rewrites: list[Rewrite], limit: int) -> list[list[Rewrite]]:
    """A matrix stays with its scales. One that exceeds the limit has a shard to itself."""
    shards: list[list[Rewrite]] = []
    room = 0
    for rewrite in rewrites:
        if (size := rewrite.size) > room or not shards:
            shards.append([])
            room = limit
        shards[-1].append(rewrite)
        room -= size
    return shards


def _write_shard(path: Path, rewrites: list[Rewrite], advanced: Callable[[int], None]) -> dict[str, Tally]:
    tensors: dict[str, Tensor] = {}
    tallies: dict[str, Tally] = defaultdict(Tally)
    for rewrite in rewrites:
        written, tally = rewrite.run()
        tensors |= written
        tallies[f"{rewrite.source} to {rewrite.target}".replace("torch.", "")] += tally
        advanced(rewrite.size)
    with replacing(path) as partial:
        write_shard(partial, tensors)
    return tallies


def _clear(stage: Path, kept: set[str]) -> None:
    """Half-written files go, and so does what another command left: an overlay's links lead into its source."""
    for path in stage.iterdir():
        if path.name not in kept:
            remove(path)
