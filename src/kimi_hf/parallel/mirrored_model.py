"""`from_pretrained(devices=N)`: a model whose calls every rank makes, and whose changes reach them or are refused."""

import copy
import functools
import gc
import importlib
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle
from transformers import Cache, PreTrainedModel

from ..cache.weight_marks import base_mark, weights_mark
from ..upstream.patches import override_methods, restore_methods
from ..upstream.torch_internals import forward_hooks, tree_leaves, version_of
from .adapters import check_adapter, delete_adapter, is_adapter, lora_layers
from .mirror import Leader, leader_of
from .ranks import generate_lock

_ELSEWHERE = 'Load it with `device_map="auto"` instead, or run your script under torchrun with `distributed_config`'
_NO_TRAINING = (
    "A model that was loaded with `devices=` cannot be trained. Use `kimi-hf finetune --devices N`, or run your script "
    "under torchrun with `distributed_config`"
)
_SETTINGS = ("use_cache", "output_hidden_states", "output_router_logits")  # of a config, that users change
_CACHE_METHODS = ["crop", "reset", "reorder_cache", "batch_repeat_interleave", "batch_select_indices"]
_CACHE_METHODS += ["activate_past_recording", "__deepcopy__"]
_CASTS = ("to", "half", "float", "bfloat16")
_KNOWN_HOOKS = ("transformers.", "peft.", f"{__name__.partition('.')[0]}.")  # that all ranks have alike


def load_on_devices(count: int, load: Callable[[], Any]) -> Any:
    """Starts the ranks and loads the model on them. Every rank calls `load`, which it must be able to unpickle."""
    gc.collect()  # a model that was deleted may still have its ranks, or after their end the first device's memory
    if dist.is_initialized() or "LOCAL_RANK" in os.environ:
        raise ValueError(
            "`devices=` starts ranks of its own, and this process already is one. Under torchrun pass "
            "`distributed_config`. After an earlier load with `devices=`, delete that model first"
        )
    return start_ranks(count, load)


def start_ranks(count: int, load: Callable[[], Any]) -> Any:
    loaded = (leader := Leader(count)).start(load, _entries)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    decoder = model.get_decoder()
    decoder._leader = leader
    decoder._likeness = likeness = _Likeness(model)
    for module in _entries(model):
        _mirror(likeness, module, "forward", _pass)
    for name, function in (
        {"save_pretrained": _method, "warm_up": _method, "train": _train} | dict.fromkeys(_CASTS, _cast)
    ).items():
        _mirror(likeness, model, name, function)
    for module in model.modules():  # the ranks' own hooks look for new adapters, which takes all of them
        if any(getattr(hook, "__self__", None) is decoder._adapters for hook in forward_hooks(module)[0].values()):
            module.register_forward_pre_hook(likeness.before_hooks, prepend=True)
    return loaded


def _entries(loaded: Any) -> list[nn.Module]:
    """Lists the modules that users call, with the model first."""
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    holders = (x for x in model.modules() if isinstance(x, PreTrainedModel) and x.get_decoder() is model.get_decoder())
    return [x for x in (*holders, model.get_input_embeddings(), model.get_output_embeddings()) if x is not None]


def _mirror(likeness: "_Likeness", target: Any, name: str, function: Callable[..., Any]) -> None:
    """Replaces a method of one object. No cycle is made, so that deleting a cache frees its memory at once."""
    if (stock := getattr(type(target), name, _copied if name == "__deepcopy__" else None)) is None:
        return
    weak = weakref.ref(target)

    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        if likeness.leader.is_calling:
            return stock(weak(), *args, **kwargs)
        return function(likeness, weak(), name, args, kwargs)

    override_methods(target, {name: method})


def _invoke(target: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return _copied(target) if name == "__deepcopy__" else getattr(target, name)(*args, **kwargs)


def _copied(cache: Cache, *_: Any) -> Cache:
    restore_methods(twin := copy.copy(cache), _CACHE_METHODS)
    return copy.deepcopy(twin)


def _caches_in(result: Any) -> list[Cache]:
    return [x for x in tree_leaves(result) if isinstance(x, Cache)]


def _method(likeness: "_Likeness", target: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return likeness.call(_invoke, target, name, args, kwargs)


def _cache_method(
    likeness: "_Likeness", cache: Cache, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    return likeness.call(_invoke, cache, name, () if name == "__deepcopy__" else args, kwargs, uses_model=False)


def _pass(likeness: "_Likeness", *call: Any) -> Any:
    """Runs a forward pass on all ranks. A backward pass from its loss or logits says why it cannot be trained."""
    out = _method(likeness, *call)
    if (device := likeness.leader.device).type != "cpu":  # a rank may yet die in one of the pass's collectives
        torch.get_device_module(device).current_stream(device).synchronize()
        likeness.leader.check()
    for name in ("loss", "logits") if torch.is_grad_enabled() else ():
        if (x := getattr(out, name, None)) is not None:
            out[name] = _Untrainable.apply(torch.zeros((), requires_grad=True), [x])
    return out


class _Untrainable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, held: list[Tensor]) -> Tensor:
        return held[0].detach()  # in a list, or the result would be a view that cannot be changed in place

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise ValueError(_NO_TRAINING)


def _train(_: "_Likeness", model: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if next(iter([*args, *kwargs.values()]), True):
        raise ValueError(_NO_TRAINING)
    return type(model).train(model, False)


def _cast(likeness: "_Likeness", model: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Casts the model to another dtype on all ranks, and refuses a move to another device."""
    result = getattr(torch.empty(0, dtype=model.dtype, device=model.device), name)(*args, **kwargs)
    if result.device != model.device:
        raise ValueError(f"A model that was loaded with `devices=` stays on them, and cannot move to {result.device}")
    if result.dtype != model.dtype:
        change_on_all_ranks(model, _invoke, "to", (result.dtype,), {})
    return model


def change_on_all_ranks(model: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function(model, *arguments)`, which may change the weights or add adapters, on every rank."""
    likeness = model.get_decoder()._likeness
    result = likeness.call(function, model, *arguments)
    likeness.leader.call(_adopt_adapters, model)
    likeness.take_note()
    return result


def needs_mirroring(model: Any) -> bool:
    """Says whether the other ranks have yet to be told of the call that this thread is in."""
    leader = leader_of(model) if isinstance(model, PreTrainedModel) and hasattr(model, "_base_record") else None
    return leader is not None and not leader.is_calling


def call_on_all_ranks(model: Any, function: Callable[..., Any], *arguments: Any, here: Callable[[], Any]) -> Any:
    return model.get_decoder()._likeness.call(function, *arguments, here=here)


def make_alike(model: Any, *others: nn.Module | None) -> None:
    """With `devices=`, gives the other ranks this one's adapters, and twins of these other models."""
    if needs_mirroring(model):
        (likeness := model.get_decoder()._likeness).align()
        likeness.send(others)


class _Adapters(NamedTuple):
    """A description of the first rank's adapters."""

    removed: list[str]
    added: dict[str, Any]  # their configs
    layers: dict[str, tuple[list[str], bool, dict[str, float]]]  # those that are active, whether they are off, scales
    weights: dict[str, tuple[torch.Size, torch.dtype]]


def _take_adapters(model: Any, given: _Adapters) -> None:
    for name in given.removed:
        delete_adapter(model, name)
    for name, config in given.added.items():
        importlib.import_module("peft").inject_adapter_in_model(config, model, name)
    for path, layer in lora_layers(model).items():
        active, disabled, layer.scaling = given.layers.get(path, ([], True, {}))
        layer.set_adapter(active)
        layer.enable_adapters(not disabled)
    for name, weight in model.named_parameters():
        if given.weights.get(name, (weight.shape, weight.dtype)) != (weight.shape, weight.dtype):
            weight.data = weight.new_empty(given.weights[name][0], dtype=given.weights[name][1])
    model.eval()
    _adopt_adapters(model)


def _adopt_adapters(model: Any) -> None:
    """Gives every rank's adapters the first rank's values."""
    (adapters := model.get_decoder()._adapters).known.clear()
    adapters.look(closely=True)


def _with_settings(model: Any, folder: str, settings: Mapping[str, Any], function: Any, *arguments: Any) -> Any:
    os.chdir(folder)
    for config, values in zip((model.config, model.get_decoder().config), settings["configs"], strict=True):
        config.update(values)
    model.generation_config = settings["generation"]
    if model.use_kernels != settings["kernels"]:
        model.use_kernels = settings["kernels"]
    return function(*arguments)


class _Likeness:
    """Knows what the other ranks have of the model, and of the objects that go with it."""

    def __init__(self, model: Any) -> None:
        self._model, self.leader = weakref.ref(model), model.get_decoder()._leader
        self._sent: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # a summary of each twin
        self._last_hook = -1
        self.take_note()

    def __reduce__(self) -> Any:
        return self.leader.__reduce__()

    @property
    def model(self) -> Any:
        self.leader.check()
        return self._model()

    def _configs(self) -> dict[str, Any]:
        return dict(getattr(self.model, "peft_config", {}))

    def _split_adapters(self) -> dict[str, int]:
        weights = self.model.named_parameters()
        return {name: version_of(x) for name, x in weights if is_adapter(name) and isinstance(x, DTensor)}

    def take_note(self) -> None:
        """Records the model's present state as the one that all ranks have."""
        self._mark, self._base = weights_mark(self.model), base_mark(self.model)
        self._known, self._split = self._configs(), self._split_adapters()

    def before_hooks(self, *_: Any) -> None:
        if not self.leader.is_calling and [*map(id, self._configs().values())] != [*map(id, self._known.values())]:
            self.align()

    def align(self) -> None:
        """Brings the other ranks' adapters up to date. Any other change is refused."""
        model, configs = self.model, self._configs()
        if self._last_hook != RemovableHandle.next_id:
            _refuse_hooks(model)
            self._last_hook = RemovableHandle.next_id
        kept = [name for name, config in self._known.items() if configs.get(name) is config]
        if weights_mark(model) == self._mark and len(kept) == len(configs) == len(self._known):
            return
        if base_mark(model) != self._base:
            raise ValueError(f"The model's weights have changed on the first of its `devices` alone. {_ELSEWHERE}")
        if not self._split_adapters().items() <= self._split.items():
            raise ValueError("With `devices=`, load an adapter on whole routed experts by `kimi_hf.load_adapter`")
        layers = lora_layers(model)
        if any(isinstance(x, nn.Dropout) and x.training and x.p for x in model.modules()):
            model.eval()  # PEFT's new modules start in training mode
        present = {name for layer in layers.values() for name in (*layer.lora_A, *layer.lora_embedding_A)}
        for config in configs.values():
            check_adapter(config)
        described = _Adapters(
            [name for name in self._known if name not in kept or name not in present],
            {name: config for name, config in configs.items() if name not in kept and name in present},
            {path: (x.active_adapters, x.disable_adapters, x.scaling) for path, x in layers.items()},
            {name: (x.shape, x.dtype) for name, x in model.named_parameters() if is_adapter(name)},
        )
        self.leader.call(_take_adapters, model, described, here=lambda: _adopt_adapters(model))
        self.take_note()

    def send(self, given: Iterable[Any]) -> None:
        """Gives the other ranks twins of new caches and of assistant models, and of those that have changed."""
        for x in given:
            is_part = id(x) in self.leader.handles and x not in self._sent
            if not isinstance(x, Cache | PreTrainedModel) or is_part or self._sent.get(x) == _summary(x):
                continue
            if isinstance(x, Cache) and (x in self._sent or int(x.get_seq_length())):
                raise ValueError(
                    "With `devices=`, each rank holds a part of a cache, and the others' parts do not match this one. "
                    "Start a new cache, change it only by its own methods, and copy it by `copy.deepcopy`"
                )
            self.leader.forget(x)
            self.leader.make(_same, x)
            self._note(x)

    def _note(self, twin: Any) -> None:
        self._sent[twin] = _summary(twin)
        for name in _CACHE_METHODS if isinstance(twin, Cache) else ():
            _mirror(self, twin, name, _cache_method)

    def call(self, function: Any, *arguments: Any, here: Any = None, uses_model: bool = True) -> Any:
        with generate_lock:
            model, leaves = self.model, tree_leaves(arguments)
            if uses_model:
                self.align()
            self.send(leaves)
            configs = [
                {x: getattr(y, x) for x in _SETTINGS if x in vars(y)}
                for y in (model.config, model.get_decoder().config)
            ]
            generation = getattr(model, "generation_config", None)
            settings = {"configs": configs, "generation": generation, "kernels": model.use_kernels}
            here, result = here or functools.partial(function, *arguments), None
            try:
                sent = model, os.getcwd(), settings, function, *arguments
                return (result := self.leader.call(_with_settings, *sent, here=here, twins=_caches_in))
            finally:
                for cache in _caches_in((leaves, result)):
                    self._note(cache)


def _same(x: Any) -> Any:
    return x


def _summary(x: Any) -> Any:
    if isinstance(x, Cache):
        return [int(layer.get_seq_length()) for layer in x.layers]
    return [x.training, *((weight.data_ptr(), version_of(weight)) for weight in x.parameters())]


def _refuse_hooks(model: nn.Module) -> None:
    """Refuses users' hooks. One that changed a result here would leave the ranks with different ones."""
    for name, module in (("every module", None), *model.named_modules()):
        for hook in (hook for hooks in forward_hooks(module) for hook in hooks.values()):
            if not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(_KNOWN_HOOKS):
                raise ValueError(
                    f"With `devices=`, the hook on {name or 'the model'} would run on one rank alone. {_ELSEWHERE}"
                )
