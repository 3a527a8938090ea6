"""The checkpoint that a source was made from.

A folder that kimi-hf has saved holds kimi-hf's code and config, which serving engines cannot use. Its base has the
release's, and the weights as they were before tuning.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from ..checkpoint.adapter_base import compare_bases
from ..checkpoint.files import Checkpoint, folder_at_hand, read_settings
from ..checkpoint.json_files import read_json_object
from ..checkpoint.naming import skipped_keys
from ..checkpoint.origin import read_origin
from ..checkpoint.pretrained import outline
from ..checkpoint.remote_code import holds_our_code
from ..experts.routed_experts import Experts
from .carried_files import COMPANION_PATTERNS, absent_code
from .source_weights import SourceWeight, list_weights

_SMALLEST_VOCABULARY = 152064  # of any release. A model with fewer tokens can have no use for a release's files.
_ASK = "Pass --base with the release's folder or Hub name. To keep the source's own files, name the source there"


def local_folder(name: str | Path, revision: str | None = None) -> Path:
    """Gives the local folder. For a Hub name, that is its snapshot in the cache, with all but the weights fetched."""
    read_settings(name, "a checkpoint", revision=revision)
    if Path(name).is_dir():
        return Path(name)
    return Path(snapshot_download(str(name), revision=revision, allow_patterns=list(COMPANION_PATTERNS)))


def find_base(source: Path, given: str | None, model: PreTrainedModel, checkpoint: Checkpoint) -> Path:
    """Gives the source's base, or the source itself if it has none.

    It raises if the converted checkpoint would need a release's files, and would lack them.
    """
    config = model.config
    whole = config.get_text_config() is not config  # no engine reads a language model as kimi-hf saves it alone
    base = _made_from(source, checkpoint, whole) if given is None else local_folder(given)
    if base.samefile(source) and (given is not None or not holds_our_code(source)):
        return source
    if whole and _kind(base) != _kind(source):
        raise ValueError(f"{source} was not made from {base}, which is another kind of model. {_ASK}")
    if whole and config.get_text_config().vocab_size >= _SMALLEST_VOCABULARY:
        if holds_our_code(base):
            raise ValueError(f"{base} has kimi-hf's code, and serving engines need the release's own. {_ASK}")
        if absent := absent_code(base):
            raise ValueError(f"{base} lacks {absent[0]}, which serving engines run. {_ASK}")
    return source if base.samefile(source) else base


def has_release_files(base: Path, source: Path) -> bool:
    """Says whether the base's files should take the place of the source's."""
    return base != source and not holds_our_code(base) and _kind(base) == _kind(source)


def base_weights(base: Path, model: Any, own: Checkpoint) -> tuple[dict[str, SourceWeight], list[SourceWeight]]:
    """Gives the base's weights by name, and those that no model loads or saves, such as multi-token prediction's.

    Both are empty unless the base has its weights, in the same axes as `model` and in other files than `own`.
    """
    if all((base / name).resolve() == path.resolve() for name, path in own.shards.items()):
        return {}, []
    with suppress(OSError, ValueError):
        theirs, checkpoint = outline(base.resolve())
        compare_bases(model._base_record, theirs._base_record)
        if _experts_by_layer(theirs) != _experts_by_layer(model):  # once it is cut, a name means another weight
            return {}, []
        weights, skipped = list_weights(theirs, checkpoint), skipped_keys(theirs, checkpoint.tensors)
        return {x.name: x for x in weights}, [x for x in weights if type(theirs) is type(model) and skipped(x.name)]
    return {}, []


def _experts_by_layer(model: PreTrainedModel) -> list[int]:
    layers = model.get_decoder().layers
    return [sum(x.num_experts for x in layer.modules() if isinstance(x, Experts)) for layer in layers]


def _made_from(source: Path, checkpoint: Checkpoint, needed: bool) -> Path:
    """Follows each folder's record back to the base. An overlay from before there were records has only its links."""
    line, shard = [source.resolve()], next(iter(checkpoint.shards))
    while holds_our_code(folder := line[-1]):
        if (named := read_origin(folder)) is not None:
            if (base := folder_at_hand(named)) is None and needed:
                raise FileNotFoundError(f"{source} was made from {named}, which is not at hand. {_ASK}")
            if base is not None and not Path(named).expanduser().is_dir():
                base = local_folder(named, revision=base.name)  # loading fetched none of the release's code
        else:
            link = folder / shard
            base = folder_at_hand(str((folder / link.readlink()).parent)) if link.is_symlink() else None
        if base is None or base.resolve() in line:
            break
        line.append(base.resolve())
    return line[-1]


def _kind(folder: Path) -> tuple[Any, ...]:
    config = read_json_object(folder / CONFIG_NAME)
    return config.get("model_type"), (config.get("text_config") or config).get("hidden_size")
