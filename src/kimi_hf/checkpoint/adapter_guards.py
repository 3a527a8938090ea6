"""Has PEFT's own functions check the adapters that they load into our models, and record those that they merge.

PEFT has no hooks for that, so its public functions are wrapped. They pass other models straight on.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..experts.routed_experts import Experts
from ..layers.ranks import local
from ..upstream.methods import Stock
from ..upstream.patches import IS_INSTALLED, Wrappers, around, override_methods, patch_on_import
from .adapter_base import check_named_base, check_saved_adapter, check_unmerged, merged_digests, save_with_record
from .adapter_values import check_finite, checked_digest
from .files import Source
from .numbers import check_numbers


def adopt_adapter(model: PreTrainedModel, config: Any) -> None:
    """Checks a PEFT config that is given to the model, and has it saved with the record of its base."""
    packed = any(isinstance(module, Experts) and (module.spec.packed or module.hot) for module in model.modules())
    for target in getattr(config, "target_parameters", None) or ():
        if packed and target.endswith(("gate_up_proj", "down_proj", "_packed", "_scale")):
            raise ValueError(
                f"PEFT's `target_parameters` cannot adapt {target} of packed or offloaded experts: "
                "use `kimi_hf.prepare_lora`"
            )
    check_numbers({key: getattr(config, key, None) for key in ("lora_alpha", "alpha_pattern")})
    if (own := model._base_record) is not None:
        check_named_base(own, model.name_or_path, config)
        merged = list(model.config.get_text_config().merged_adapters)
        record = own | ({"merged": merged} if merged else {})
        override_methods(config, {"save_pretrained": partial(save_with_record, config, record)})
    if not hasattr(model, "_finite_adapters"):  # for `set_peft_model_state_dict`
        model._finite_adapters = model.register_load_state_dict_pre_hook(_check_state)


def _is_ours(model: nn.Module) -> bool:
    return hasattr(model, "_base_record")  # PEFT's wrappers pass the question on


def _check_state(model: nn.Module, tensors: Mapping[str, Any], *_: Any) -> None:
    for key, tensor in tensors.items():
        if ".lora_" in key or ".modules_to_save." in key:
            check_finite(key, local(tensor))


def load_checked(stock: Stock, model: Any, model_id: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_ours(model):
        check_saved_adapter(model, Source.of(model_id, kwargs).find)
    return stock(model, model_id, *args, **kwargs)


def _hotswap_folder(stock: Stock, model: Any, model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
    return load_checked(stock, model, model_name_or_path, *args, **kwargs)


def _hotswap(stock: Stock, model: Any, state_dict: Mapping[str, Tensor], *args: Any, **kwargs: Any) -> Any:
    if _is_ours(model):
        check_unmerged(model, checked_digest(state_dict.items()))
    return stock(model, state_dict, *args, **kwargs)


def _merge_and_unload(stock: Stock, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_ours(tuner):
        _check_state(tuner, dict(tuner.named_parameters()))  # first, since a merge changes the weights in place
    return _unload(stock, tuner, *args, **kwargs)


def _unload(stock: Stock, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    layers = list(tuner.modules()) if _is_ours(tuner) else []
    model = stock(tuner, *args, **kwargs)
    if digests := merged_digests(layers):
        config = model.config.get_text_config()
        config.merged_adapters = [*getattr(config, "merged_adapters", ()), *digests]
    return model


PEFT_GUARDS: Wrappers = {
    "peft.peft_model": {"PeftModel.load_adapter": around(load_checked)},
    "peft.tuners.lora.model": {
        "LoraModel.merge_and_unload": around(_merge_and_unload),
        "LoraModel.unload": around(_unload),  # which keeps what `merge_adapter` has merged
    },
    "peft.utils.hotswap": {
        "hotswap_adapter": around(_hotswap_folder),
        "hotswap_adapter_from_state_dict": around(_hotswap),
    },
}

if not IS_INSTALLED:  # a checkpoint's copy of this code has no `auto.py`
    patch_on_import(PEFT_GUARDS)
