"""Plans a conversion from the headers, and then writes it a shard at a time."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from ..checkpoint.adapter_base import check_saved_adapter
from ..checkpoint.files import Checkpoint, Source, weights_stem
from ..checkpoint.json_files import VOCABULARIES, read_json_object
from ..checkpoint.pretrained import outline
from ..checkpoint.save import check_no_adapter, is_overwritten
from ..checkpoint.staged_folder import check_destination, finish, remove, staged_folder
from ..checkpoint.writing import write_description, write_index, write_shard
from ..formats.merging import ADAPTERS_UPDATE, Tally, UpdateLost
from ..formats.modelslim import DESCRIPTION_NAME, WEIGHTS_STEM
from ..formats.mxfp4 import mxfp4_settings
from .base_checkpoint import base_weights, find_base, has_release_files, local_folder
from .carried_files import carry_added_tokens, copy_companions, list_companions, settings_in_form_of, write_config
from .cutting import Cut
from .journal import JOURNAL, Journal, fingerprint, is_record_of, replacing
from .pruning import Pruning
from .recipes import float_type, target_format
from .rewriting import Rewrite
from .saved_adapter import SavedAdapter
from .source_weights import SourceWeight, list_weights

_JUDGED_FROM = 1 << 30  # bytes written, from which a merge is known to keep its update or to lose it


class Progress(Protocol):
    def resumed(self, shards: int, size: int) -> None: ...

    def advanced(self, size: int) -> None: ...

    def wrote(self, shard: str) -> None: ...


class Conversion:
    """Everything that the headers can show to be wrong is refused here, before anything is written."""

    def __init__(
        self,
        name: Path,
        destination: Path,
        target: str | None,
        shard_bytes: int,
        adapter: Path | None,
        overwrite: bool,
        base: str | None = None,
        layers: int | None = None,
        pruning: Pruning | None = None,
    ) -> None:
        """`name` is the source's folder or Hub name, and `base` that of the checkpoint that it was made from.

        With no `target`, each weight keeps its format. With `layers`, only the first so many are written.
        """
        finish(destination)
        self._finished = (destination / JOURNAL).is_file()  # an earlier run was cut short at its very end
        source = local_folder(name)
        check_destination(source, destination, overwrite or self._finished)
        check_no_adapter(destination)
        self.source, self.destination, self.target = source, destination, target
        saved = None if adapter is None else SavedAdapter(adapter)
        model, self._checkpoint = outline(source.resolve() if name.is_dir() else str(name))
        self.config, self._text_config = model.config, model.config.get_text_config()
        depth = self._text_config.num_hidden_layers
        if layers is not None and not 0 < layers <= depth:
            raise ValueError(f"--layers is {layers}; it must be from 1 to the model's {depth}")

        self._adapter, self._merged = adapter, list(self._text_config.merged_adapters)
        if adapter is not None:
            model.name_or_path = str(name)  # as an adapter with no record of its base would have it
            self._merged += filter(None, [check_saved_adapter(model, Source(str(adapter)).find)])
        origin = find_base(source, base, model, self._checkpoint)
        self._release = origin if has_release_files(origin, source) else source
        self._companions = list_companions(source, self._release)
        self._settings = read_json_object(source / CONFIG_NAME)
        if self._release != source:
            self._settings = settings_in_form_of(self._release, model.config)

        untuned, unsaved = base_weights(origin, model, self._checkpoint)
        self._vocab_size, self.rewrites = _plan(model, self._checkpoint, target, saved, untuned, unsaved)
        self.cut: Cut | None = None
        if layers or pruning:
            kept = pruning.choose(model, self._checkpoint, layers or depth, self.rewrites) if pruning else {}
            self.cut = Cut(layers or depth, kept)
            self.rewrites, self._settings = list(self.cut.rewrites(self.rewrites)), self.cut.settings(self._settings)
        self.knows_update = bool(saved or untuned)  # or else `before_tuning` guesses whether there is one
        self.update_name = ADAPTERS_UPDATE if saved else "the update"
        if target == "mxfp4" and not any(rewrite.format for rewrite in self.rewrites):
            where = f" in its first {layers} layer(s)" if layers else ""
            raise ValueError(f"{source} has no routed experts{where}, which are all that MXFP4 applies to")
        self.modelslim = target == "w4a8" or (target is None and self._checkpoint.description is not None)
        self._stem = WEIGHTS_STEM if self.modelslim else weights_stem(None)
        shards = _in_shards(self.rewrites, shard_bytes)
        self.shards = {f"{self._stem}-{n:05}-of-{len(shards):05}.safetensors": x for n, x in enumerate(shards, 1)}
        self.size = sum(rewrite.size for rewrite in self.rewrites)

        listings = [source / name for name in (CONFIG_NAME, DESCRIPTION_NAME, self._checkpoint.index) if name]
        base_files = {stored.file for x in untuned.values() for stored in x.tensors.values() if stored.file}
        rounds_experts = any(x.rounds_floats and x.weight.expert for x in self.rewrites)
        layout = [(name, x[0].weight.name, sum(y.size for y in x)) for name, x in self.shards.items()]
        self._job = {
            "--to": target,
            "--layers": str(layers) if layers else None,
            "choice of experts": _digest(self.cut.experts) if self.cut and self.cut.experts else None,
            "source": fingerprint([*filter(Path.exists, listings), *self._checkpoint.shards.values()]),
            "--adapter": fingerprint(saved.files) if saved else None,
            "rounding of merges": "unbiased" if saved else None,
            "--base": fingerprint([*sorted(map(Path, base_files)), origin / CONFIG_NAME]) if origin != source else None,
            "rounding of tuned weights": "unbiased" if rounds_experts else None,
            "--max-shard-size": str(shard_bytes),
            "layout of shards": _digest(layout),
        }
        if self._finished and not is_record_of(destination, self._job):
            (destination / JOURNAL).unlink()
            self._finished = False
            check_destination(source, destination, overwrite)

    @property
    def rotated(self) -> bool:
        return bool(self._text_config.quarot)

    def run(self, progress: Progress) -> dict[str, Tally]:
        """Writes the checkpoint, and gives the tallies by change of format."""
        if not self._finished:
            stale = partial(is_overwritten, self.destination, not self._companions.keys().isdisjoint(VOCABULARIES))
            with staged_folder(self.destination, stale, resumable=True) as stage:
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
        copy_companions(self._companions, stage)
        total, adapted = Tally(), 0
        for number, (name, rewrites) in enumerate(self.shards.items(), 1):
            if name not in done:
                done[name] = _write_shard(stage / name, rewrites, progress.advanced)
                journal.add(stage / name, done[name])
                progress.wrote(name)
            total = sum(done[name].values(), total)
            adapted += sum(rewrite.size for rewrite in rewrites if rewrite.changes or rewrite.tuned)
            if self.knows_update and (adapted >= _JUDGED_FROM or number == len(self.shards)):  # early, not after days
                try:
                    total.check_kept(self.update_name)
                except UpdateLost:
                    remove(stage)
                    raise
        self._write_listings(stage)

    def _write_listings(self, stage: Path) -> None:
        places = {key: name for name, rewrites in self.shards.items() for x in rewrites for key in x.layout}
        write_index(stage, self._stem, places, self.size)
        rotation = self._rotation() if self.modelslim else None
        if self.modelslim:
            forms: Any = {key: rewrite.format for rewrite in self.rewrites for key in rewrite.layout}
            write_description(stage, forms, rotation)
        unmarked = self.rotated and rotation is None
        converted = self.target is not None
        write_config(self._settings, stage, converted, self._quantization(), unmarked, self._vocab_size, self._merged)
        for tuned in filter(None, (self.source if self._release != self.source else None, self._adapter)):
            carry_added_tokens(tuned, stage, self._vocab_size or self._text_config.vocab_size)

    def _rotation(self) -> Tensor | None:
        """Gives QuaRot's rotation, the transpose of `rot_proj`. vllm-ascend builds that only if the folder has it."""
        if self._checkpoint.rotation is not None:
            return self._checkpoint.rotation.read()
        inverse = next((x for key, x in self._checkpoint.tensors.items() if key.endswith(".rot_proj.weight")), None)
        return None if inverse is None else inverse.read().T.contiguous()

    def _quantization(self) -> dict[str, Any] | None:
        if self.target is None and any(rewrite.format for rewrite in self.rewrites):
            return self._text_config._quantization
        if self.target != "mxfp4":
            return None
        if all((None if rewrite.tuned else rewrite.weight.format) == rewrite.format for rewrite in self.rewrites):
            return self._text_config._quantization
        settings = mxfp4_settings()
        return settings | {"ignore": [*settings["ignore"], "re:.*vis(ion|ual).*"]}  # Dots3-Note's tower has experts too


def _plan(
    model: PreTrainedModel,
    checkpoint: Checkpoint,
    target: str | None,
    adapter: SavedAdapter | None,
    untuned: Mapping[str, SourceWeight],
    unsaved: list[SourceWeight],
) -> tuple[int | None, list[Rewrite]]:
    """Gives the size of the vocabulary if the adapter changes it, and what becomes of each weight."""
    weights = list_weights(model, checkpoint)
    present = {weight.name for weight in weights}
    weights += [weight for weight in unsaved if weight.name not in present]
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [f"{name}.weight" for name, module in model.named_modules() if module in tables]
    weights, vocab_size = adapter.resized(weights, names) if adapter else (weights, None)
    tied = [name for pair in model.all_tied_weights_keys.items() for name in pair]
    changes = adapter.match(weights, tied) if adapter else {}
    if target is None:
        return vocab_size, [Rewrite(x, x.format or x.tensors["weight"].dtype) for x in weights]
    rewrites = (
        Rewrite(x, target_format(target, model, x) or float_type(model, x), changes.get(x.name, ())) for x in weights
    )
    return vocab_size, [x.with_base(untuned.get(x.weight.name)) for x in rewrites]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _in_shards(rewrites: list[Rewrite], limit: int) -> list[list[Rewrite]]:
    """Groups weights into shards. A matrix stays with its scales, and one that exceeds the limit has its own shard."""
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
    """Removes half-written files, and what another command left: an overlay's links lead into its source."""
    for path in stage.iterdir():
        if path.name not in kept:
            remove(path)
