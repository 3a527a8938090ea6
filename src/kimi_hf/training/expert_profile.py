"""What a model makes of a user's data: each routed expert's use and weight, and the loss on held-out records."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from tqdm import tqdm
from transformers import BatchFeature, PreTrainedModel

from ..checkpoint.json_files import read_json_object, write_json_object
from ..layers.loss import predicted_tokens
from .collator import ConversationCollator
from .data import Reading, open_conversations
from .records import Record

_VERSION = 1  # of a profile's file
_MOST_HELD_OUT = 200  # records, by default


@dataclass(frozen=True)
class DataSource:
    """All that is needed to read the same records again, and to hold the same ones out."""

    name: str
    image_root: str | None
    ignore_columns: list[str]
    max_length: int
    held_out: int | None  # records; by default a tenth, and at most 200


class ProfileData:
    """A data file, whose held-out records lie evenly through it."""

    def __init__(self, source: DataSource, processor: Any) -> None:
        self._collator = ConversationCollator(processor, max_length=source.max_length, padding_free=True)
        self._source, self._limit = source, source.max_length
        reading = Reading({key.strip().lower() for key in source.ignore_columns})
        self._records = open_conversations(source.name, source.image_root, "train", processor, reading)
        total = len(self._records)
        count = min(_MOST_HELD_OUT, math.ceil(total / 10)) if source.held_out is None else source.held_out
        if not 0 < count < total:
            raise ValueError(
                f"{source.name} has {total} record(s): too few to hold {count or 1} out and measure others"
            )
        self.held_out = [(index + 1) * total // count - 1 for index in range(count)]
        self.measured = sorted({*range(total)} - {*self.held_out})

    def check(self) -> None:
        """Raises a ValueError that lists the bad records."""
        self._records.check(self._source.name, self._collator)

    def digest(self) -> str:
        """Identifies the held-out records' tokens and labels."""
        digest = hashlib.sha256()
        for index in self.held_out:
            batch = self._collator([self._records[index]])
            digest.update(repr((batch["input_ids"].tolist(), batch["labels"].tolist())).encode())
        return digest.hexdigest()

    @torch.no_grad()
    def loss(self, model: PreTrainedModel, indices: Sequence[int], doing: str) -> float:
        """Runs these records, and gives the mean loss of the tokens that fine-tuning would learn."""
        total, tokens = 0.0, 0
        with tqdm(total=len(indices), desc=doing, unit=" records", leave=False, disable=None) as progress:
            for records in self._packed(indices):
                batch = BatchFeature(self._collator(records)).to(model.device)
                count = predicted_tokens(batch["labels"])
                total, tokens = total + float(model(**batch, use_cache=False).loss) * count, tokens + count
                progress.update(len(records))
        return total / max(1, tokens)

    def _packed(self, indices: Sequence[int]) -> Iterator[list[Record]]:
        """Yields as many records at a time as fit a pass, since each pass fetches the offloaded experts again."""
        records: list[Record] = []
        room = self._limit
        for record in map(self._records.__getitem__, indices):
            if (length := self._collator([record])["labels"].shape[1]) > room and records:
                yield records
                records, room = [], self._limit
            records.append(record)
            room -= length
        yield records


@dataclass(frozen=True)
class LayerUse:
    """How one layer's experts were used. Each list has an entry for each expert."""

    choices: list[int]  # the measured tokens that chose it
    weights: list[float]  # the sum of their routing weights
    held_out_choices: list[int]

    def __post_init__(self) -> None:
        lists: tuple[Sequence[float], ...] = self.choices, self.weights, self.held_out_choices
        if len({len(values) for values in lists}) > 1 or not all(0 <= x < math.inf for values in lists for x in values):
            raise ValueError("A layer's choices and weights must be equally many finite numbers")

    def best(self, count: int, groups: int = 1) -> list[int]:
        """Gives the experts with the most weight, in rising order, and equally many from each of a router's groups."""
        members = np.arange(len(self.weights)).reshape(groups, -1)
        ranks = np.argsort(-np.array(self.weights)[members], kind="stable")[:, : count // groups]
        return sorted(np.take_along_axis(members, ranks, 1).flatten().tolist())


@dataclass(frozen=True)
class ExpertProfile:
    model: str
    router: list[float]  # a sample of its weights
    data: DataSource
    held_out_digest: str
    held_out_loss: float
    layers: dict[int, LayerUse]  # by index in the decoder

    @classmethod
    def read(cls, path: Path) -> Self:
        found = read_json_object(path)
        if found.pop("kimi_hf_profile", None) != _VERSION:
            raise ValueError(f"{path} is not a profile of version {_VERSION}, as `kimi-hf profile` writes")
        try:
            layers = {int(index): LayerUse(**layer) for index, layer in found["layers"].items()}
            found |= {"router": [*map(float, found["router"])], "held_out_loss": float(found["held_out_loss"])}
            found |= {"data": DataSource(**found["data"]), "layers": layers}
            return cls(**found)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"{path} is a damaged profile ({type(error).__name__}: {error})") from error

    def write(self, path: Path) -> None:
        write_json_object(path, {"kimi_hf_profile": _VERSION, **asdict(self)})

    def share_kept(self, kept: Mapping[int, Sequence[int]], kind: str) -> float:
        """Gives the share of one of `LayerUse`'s lists that falls to these experts, over their layers."""
        values = {index: np.array(getattr(self.layers[index], kind)) for index in kept}
        return float(sum(x[list(kept[index])].sum() for index, x in values.items()) / sum(map(np.sum, values.values())))

    def draw(self, path: Path) -> None:
        """Draws two heat maps, with a row for each layer and its experts in order of their weight."""
        layers, margin = list(self.layers.values()), 40
        experts, row = max(len(layer.weights) for layer in layers), max(4, min(24, 400 // len(layers)))
        width, height = experts * max(1, 896 // experts), len(layers) * row
        picture = Image.new("RGB", (width + 2 * margin, 2 * height + 4 * margin), "white")
        pen = ImageDraw.Draw(picture)
        for number, (kind, title) in enumerate({"choices": "Tokens", "weights": "Routing weight"}.items()):
            shades, top = np.zeros((len(layers), experts), np.uint8), margin + number * (height + margin)
            for shade, layer in zip(shades, layers, strict=True):
                values = np.array(getattr(layer, kind))[np.argsort(-np.array(layer.weights), kind="stable")]
                over_mean = np.maximum(values / max(values.mean(), 1e-30), 1 / 8)
                shade[: len(values)] = np.clip((np.log2(over_mean) + 3) / 6 * 255, 0, 255)
            heat = ImageOps.colorize(Image.fromarray(shades), "#f7f7f7", "#08306b", mid="#6baed6")
            picture.paste(heat.resize((width, height), Image.Resampling.NEAREST), (margin, top))
            pen.text((margin, top - 16), f"{title} of each expert, by layer", "black")
            for place, index in list(enumerate(self.layers))[:: math.ceil(12 / row)]:
                pen.text((margin - 22, top + place * row), str(index), "black")
            for quarter in range(1, 5):
                pen.text((margin + width * quarter // 4 - 8, top + height + 2), str(experts * quarter // 4), "black")
        key = (
            "Experts in order of weight. White is 1/8 of the layer's mean or less, and the darkest 8 times it or more."
        )
        pen.text((margin, 2 * height + 3 * margin), key, "black")
        picture.save(path, "PNG")
