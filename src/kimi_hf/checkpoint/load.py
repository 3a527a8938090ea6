"""Loading, in four steps: open the files, fit the model's modules to their formats, verify, and place and read."""

import copy
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.integrations.peft import maybe_load_adapters
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, logging

from ..experts.routed_experts import Experts
from ..formats.base import FLOAT_TYPES, DiskFormat
from ..formats.packed_linear import PackedLinear, PackedModule
from ..formats.settings import configured_format
from ..formats.stored_tensors import StoredTensor
from ..parallel.layout_choice import Purpose
from ..parallel.placement import ExpertFiles, Placement, pop_placement
from ..parallel.recommendation import recommend
from ..upstream.methods import Model
from ..upstream.transformers_internals import is_on_hub_mount, meshes_of
from .adapter_base import check_saved_adapter, describe_base
from .distributed import convert_whole, leave_slices_unread, read_slices, split_model
from .files import Checkpoint, Source
from .mapped_files import MappedFiles
from .naming import ByModule, StackedMatrix, sort_by_module, stacked_experts
from .staged_folder import refuse_unfinished
from .verify import match_checkpoint

_MUCH_FASTER = 2  # times

# The format of matrices that must be alike, from the tensors of each and their number of inputs. None for floats.
_FormatOf = Callable[[Sequence[dict[str, StoredTensor]], int], DiskFormat | None]


@dataclass(frozen=True)
class LoadPlan:
    """What one call of `from_pretrained` reads, and where it may go."""

    checkpoint: Checkpoint
    placement: Placement

    def __deepcopy__(self, memo: object) -> "LoadPlan":
        return self  # it rides on the config, which transformers copies


def plan_load(name: str | os.PathLike[str] | None, options: dict[str, Any]) -> LoadPlan:
    """Changes `from_pretrained`'s options, so that transformers hands the plan back and looks for no other files."""
    placement = pop_placement(options)
    plan = LoadPlan(_open(name, options), placement)
    settings = {"load_plan": plan, "transformers_weights": next(iter(plan.checkpoint.shards), None)}
    if isinstance(options.get("config"), PreTrainedConfig):
        options["config"] = copy.deepcopy(options["config"])
        options["config"].update(settings)
    else:
        options.update(settings)
    return plan


def _open(name: str | os.PathLike[str] | None, options: dict[str, Any]) -> Checkpoint:
    if name is None:
        return Checkpoint({key: StoredTensor.held(key, x) for key, x in (options.get("state_dict") or {}).items()})
    source = Source.of(name, options)
    refuse_unfinished(Path(name))
    adapter, base, adapter_options = maybe_load_adapters(name, source.options, **(options.get("adapter_kwargs") or {}))
    adapter_files = Source.of(adapter, {**options, **adapter_options}) if adapter else None
    if adapter_files and adapter_files.find(ADAPTER_SAFE_WEIGHTS_NAME) is None:
        raise FileNotFoundError(f"{adapter} lacks {ADAPTER_SAFE_WEIGHTS_NAME}, and kimi-hf does not unpickle weights")
    if base != name:
        source = Source.of(base, options)
    unmapped = options.get("disable_mmap") or is_on_hub_mount(source.name)
    return replace(Checkpoint.open(source, options.get("variant"), mapped=not unmapped), adapter=adapter_files)


def load_weights(
    model: PreTrainedModel, plan: LoadPlan, load_config: LoadStateDictConfig, read_tensors: Callable[..., Any]
) -> Any:
    """Fits, verifies, places and reads the model.

    The model is on the meta device. `read_tensors` is transformers' loader, whose result is returned.
    """
    checkpoint, mapping, config = plan.checkpoint, load_config.weight_mapping, model.config.get_text_config()
    model._rotation = checkpoint.rotation and checkpoint.rotation.read()
    model._base_record = describe_base(checkpoint, config.quarot)
    if checkpoint.adapter is not None:  # now, and not after an hour of loading
        check_saved_adapter(model, checkpoint.adapter.find)
    model._text_end, model._reply_end = checkpoint.text_end, config.eos_token_id
    model._saved_generation = checkpoint.generation

    mapped, found = MappedFiles(checkpoint), fit_modules(model, checkpoint, mapping)
    match = match_checkpoint(model, checkpoint, found, mapping, not load_config.ignore_mismatched_sizes)
    files = ExpertFiles(match.stored, checkpoint.mapped) if checkpoint.shards else None
    if meshes_of(model) is None:
        _suggest_devices(model, plan.placement)
        plan.placement.apply(model, load_config, files)
    else:
        convert_whole(model, match, mapping)
        split_model(model, plan.placement, load_config, files)
        assert files is not None
        leave_slices_unread(model, match, files, torch.device(load_config.device_map[""]))

    # Offloaded experts and other stages' layers have left the model.
    own = model.state_dict()
    tensors = {key: stored for name in own for key, stored in match.sources.get(name, {}).items()}
    # accelerate runs layers that are offloaded to disk from these files. It would cast 8-bit floats, not view them.
    as_they_lie = {
        key: stored.file
        for key, stored in tensors.items()
        if isinstance(stored, StoredTensor) and stored.file and stored.dtype != torch.float8_e4m3fn
    }
    load_config = replace(load_config, sharded_metadata={"weight_map": as_they_lie})
    paths = [str(path) for path in checkpoint.shards.values()] or None
    loaded = read_tensors(model, tensors, paths, load_config)

    for module in model.modules():  # the loader makes every float trainable
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(module, PackedModule) and name in module.packed_names:
                parameter.requires_grad_(False)
    if meshes_of(model) is not None and files is not None:
        read_slices(model, files)
    if meshes_of(model) is not None and model.config.distributed_config.pp_size > 1:
        model.requires_grad_(False)
    mapped.keep_those_of(model, match.stored)
    model._mapped_files = mapped
    model._unread = {stored.file: stored.key for stored in match.unread if stored.file}
    return loaded


def _suggest_devices(model: PreTrainedModel, placement: Placement) -> None:
    if placement.strategy == "auto" and placement.max_memory is None:
        found = recommend(model, Purpose(False, False, placement.offload, placement.cache))
        if found is not None and found.gain >= _MUCH_FASTER:
            logging.get_logger("transformers.kimi_hf").warning(
                f"Under a device map, one device works at a time. For inference, `devices={found.devices}` "
                f"in its place is estimated to be {found.gain:.0f} times as fast."
            )


def outline_of(model_class: type, config: PreTrainedConfig, checkpoint: Checkpoint) -> Any:
    """Gives the model on the meta device as `from_pretrained` would load it, and with the same refusals."""
    embeddings = (stored.dtype for key, stored in checkpoint.tensors.items() if key.endswith("embed_tokens.weight"))
    dtype = config.dtype or next((kind for kind in embeddings if kind in FLOAT_TYPES), torch.bfloat16)
    with torch.device("meta"):
        model = Model.from_config.of(model_class)(copy.deepcopy(config), dtype=dtype)
    mapping = get_model_conversion_mapping(model)
    match_checkpoint(model, checkpoint, fit_modules(model, checkpoint, mapping), mapping, all_offsets=False)
    return model


def fit_modules(model: PreTrainedModel, checkpoint: Checkpoint, mapping: list[Any]) -> ByModule:
    """Gives a model on the meta device the modules that the files call for. Returns their tensors by module."""
    _add_rotation(model, checkpoint)
    found = sort_by_module(model, checkpoint.tensors.values(), mapping)
    model._adapt_stored(found)
    _pack_modules(model, checkpoint, found)
    return found


def _add_rotation(model: PreTrainedModel, checkpoint: Checkpoint) -> None:
    """Gives a rotated model's projector its rotation.

    QuaRot turns the residual stream. The weights absorb that, but for the image features that enter it.
    """
    config = model.config.get_text_config()
    if not (checkpoint.rotated or config.quarot):
        return
    config.quarot, width = True, config.hidden_size
    for path, module in list(model.named_modules()):
        if path.rpartition(".")[2] == "mm_projector":
            module.rot_proj = nn.Linear(width, width, bias=False, device="meta", dtype=model.dtype)
            module.register_forward_hook(_rotate)


def _rotate(projector: Any, inputs: Any, features: Tensor) -> Tensor:
    return projector.rot_proj(features)


def _pack_modules(model: PreTrainedModel, checkpoint: Checkpoint, found: ByModule) -> None:
    """Swaps in a packed module wherever the files hold quantised tensors."""
    if (format_of := format_finder(model, checkpoint)) is None:
        return
    with torch.device("meta"):
        for path, linear in list(model.named_modules()):
            if isinstance(linear, nn.Linear) and (form := format_of([found.get(path, {})], linear.in_features)):
                packed = PackedLinear(linear.in_features, linear.out_features, form)
                packed.bias = linear.bias
                model.set_submodule(path, packed)

        for path, module, matrices in stacked_experts(model):
            count = module.num_experts
            gate_up, down = (format_of(_tensors_of(path, count, one, found), one.inputs) for one in matrices)
            if (gate_up, down) == (matrices[0].format, matrices[1].format):
                continue
            if bool(gate_up) != bool(down):
                raise ValueError(f"{path} has both float and quantised matrices; they must all be one or the other")
            model.set_submodule(path, Experts(count, replace(module.spec, gate_up=gate_up, down=down)).to(model.dtype))


def format_finder(model: PreTrainedModel, checkpoint: Checkpoint) -> _FormatOf | None:
    config = model.config.get_text_config()
    if (description := checkpoint.description) is not None:
        config._quantization = None  # it would be the source's, left behind

        def by_tag(matrices: Sequence[dict[str, StoredTensor]], inputs: int) -> DiskFormat | None:
            names = [next(iter(tensors.values())).key.rpartition(".")[0] for tensors in matrices if tensors]
            return description.format_of(names, _merged(matrices), inputs)

        return by_tag
    if config._quantization is None:
        return None
    announced = configured_format(config._quantization)
    return lambda matrices, inputs: announced.as_stored(_merged(matrices))


def _merged(matrices: Sequence[dict[str, StoredTensor]]) -> dict[str, StoredTensor]:
    """Joins the experts' tensors, so that one which an expert lacks is not taken for a different format."""
    return {name: stored for tensors in reversed(matrices) for name, stored in tensors.items()}


def _tensors_of(path: str, count: int, matrix: StackedMatrix, found: ByModule) -> list[dict[str, StoredTensor]]:
    if path not in found:
        return [found.get(f"{path}.{expert}.{part}", {}) for expert in range(count) for part in matrix.parts]
    # Saved with `save_original_format=False`, as stacks.
    prefix = "gate_up_" if len(matrix.parts) == 2 else "down_"
    stacks = {name.removeprefix(prefix): stored for name, stored in found[path].items() if name.startswith(prefix)}
    return [{name if name == "weight" else f"weight_{name}": stored for name, stored in stacks.items()}]
