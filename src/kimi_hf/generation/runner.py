"""Runs a decoder's steps on captured graphs. It lasts as long as the model, and has a graph for each shape of step.

The ranks decide together what to capture, to drop and to give up, since HCCL replays only graphs of one capture.
"""

import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.distributed.fsdp import is_fsdp_managed_module

from ..cache.attention_layers import PAGE
from ..cache.interface import cached_tokens, has_uncommitted, is_recording
from ..cache.model_changes import Appearance
from ..cache.paged_rows import PagedRows, RowStep, Seat
from ..cache.pages import MOST_STEP_TOKENS, PagedStep, Pool, PoolLayout
from ..cache.pooled import PooledCache, fits_a_pool
from ..cache.rollback import KdaInputs
from ..layers.decoder import LayerPass, States
from ..layers.documents import Step
from ..layers.norms import running_device
from ..layers.projections import SEPARATE, MergedProjections, Projections
from ..ops.dispatch import computed_type
from ..ops.graph_cuts import GRAPH_CLASSES, graph_break
from ..ops.self_check.compare import out_of_memory, summary
from ..parallel.ranks import Peers, end_if_abandoned, end_rank, peers_of
from ..upstream.torch_internals import before_process_groups_end, tree_map_only
from .pool_sizes import first_size, make_room, too_large_to_keep
from .step_graphs import Graphs, NotCapturable, Trace, cloned, graph_device, tensors_in

STEP_SIZES = (1, 8, MOST_STEP_TOKENS)  # tokens of a row. A step is filled up to the next of them.
MOST_GRAPHS = 1024  # an NPU has 1,984 streams, and each graph may hold one
_MOST_SHAPES = 32
_LISTED_PAGES = 256  # for each of the scheduler's rows, or the next power of two: each width has graphs of its own

_Result = tuple[States, dict[int, Tensor]]


class _Inputs(NamedTuple):
    """All that a step reads besides its states. It follows the layers from device to device."""

    arguments: Any
    rows: Tensor  # as `PagedStep` takes them
    visible: Tensor | None
    real: Tensor | None


@dataclass
class _Capture:
    graphs: Graphs
    inputs: list[Tensor]  # the tensors that the graphs read
    recorded: dict[int, KdaInputs] = field(default_factory=dict)  # what a tentative step leaves
    chosen: list[tuple[Any, Tensor]] = field(default_factory=list)  # each offloaded layer, and its choices
    commit: "_Capture | None" = None

    def replay(self, inputs: Sequence[Tensor]) -> Any:
        for kept, new in zip(self.inputs, inputs, strict=True):
            kept.copy_(new)
        result = self.graphs.replay()
        for layer, experts in self.chosen:
            layer.chosen = experts
        return result


def can_capture(model: PreTrainedModel) -> bool:
    """Says whether steps can be captured. Under FSDP no layer can be, since hooks gather its weights."""
    decoder = model.get_decoder()
    if (decoder._runner and decoder._runner.failed) or is_fsdp_managed_module(model):
        return False
    return any(x.device.type in GRAPH_CLASSES for x in decoder.parameters())


def runner_of(model: PreTrainedModel) -> "Runner":
    decoder = model.get_decoder()
    decoder._runner = decoder._runner or Runner(decoder, peers_of(model))
    return decoder._runner


class Runner:
    def __init__(self, decoder: PreTrainedModel, peers: Peers) -> None:
        self._decoder, self._peers = weakref.proxy(decoder), peers  # a cycle would keep the weights past a `del`
        self.failed = False
        self.captures: OrderedDict[Any, _Capture] = OrderedDict()  # the latest last
        self.pool: Pool | None = None  # for the cache of a `generate`
        self.rows: PagedRows | None = None  # the schedulers' rows
        self.prompts = weakref.WeakKeyDictionary[Cache, int]()  # the schedulers' open prompts, with their pages
        self._resting = False  # after a capture has run out of memory, until the next `refresh`
        self._graph_pools: dict[torch.device, Any] = {}
        self._project = MergedProjections()
        self._appearance: Appearance | None = None
        self._devices: list[torch.device | None] = []  # of each layer's graph, or None if it runs eagerly
        self._versions: list[int] = []
        self._weights: object = None  # the mark of the weights that `_project` has copied from
        self._cache: Cache | None = None  # of the running `generate`
        self._pooled: PooledCache | None = None
        self._expected = 0  # tokens that it may add
        if peers.meshes:
            before_process_groups_end(self.forget)

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the model makes its own

    def forget(self) -> None:
        """Drops every graph."""
        devices, self._graph_pools, self._project = self._graph_pools, {}, MergedProjections()
        for device in devices:
            torch.get_device_module(device).synchronize(device)
        self.captures.clear()
        for device in devices:
            getattr(torch.get_device_module(device), "empty_cache", lambda: None)()

    def kept_on(self, device: torch.device) -> int:
        pools = self.pool, self.rows and self.rows.pool
        prompts = self.layout().nbytes(len(self.prompts), sum(self.prompts.values()), device) if self.prompts else 0
        return prompts + sum(pool.layout.nbytes(pool.slots, pool.pages, device) for pool in pools if pool)

    def refresh(self, weights: Callable[[], object], lasting: bool = False) -> None:
        """Drops the graphs if the model has changed. `weights` gives a mark of the weights as they are.

        The mark is `lasting` if it will hold for the steps that follow, and no `decoding` takes one after them.
        """
        stale = self._project.has_copies and weights() != self._weights
        self._look(stale or self._appearance is None or self._appearance.has_changed())
        self._resting = False
        if lasting:
            self._weights = weights()

    @contextmanager
    def decoding(self, cache: Cache, new_tokens: int, weights: Callable[[], object], kept: bool) -> Iterator[None]:
        """Has the runner take the model's steps on `cache` meanwhile. `weights` gives a mark of the present weights.

        Unless the cache is `kept` by the caller, it does not get its tokens back from the pool.
        """
        if self._cache is not None:  # a logits processor has called `generate`
            yield
            return
        self._release()  # a Ctrl-C may have left the last call's cache in the pool
        self.refresh(weights)
        if self._peers.any(self.pool is None) and self.pool is not None:  # another rank found no room for its own
            self.pool = None
            self.forget()
        self._cache, self._expected = cache, new_tokens
        try:
            yield
        finally:
            self._cache = None
            try:
                self._release(kept)
            finally:
                self._weights = weights() if self._project.has_copies else None

    def _look(self, changed: bool) -> None:
        """Drops the graphs on all ranks if any rank's layers or slots have changed."""
        decoder = self._decoder
        versions = [x.version for x in dict.fromkeys(experts.hot.budget.hot_set for experts in decoder._offloaded)]
        if not self._peers.any(changed or versions != self._versions):
            return
        self.forget()
        self._appearance, self._versions = Appearance(decoder.layers), versions
        devices = [graph_device(layer, decoder.device) for layer in decoder.layers]
        eager = self._peers.largest([device is None for device in devices])
        self._devices = [None if skipped else device for device, skipped in zip(devices, eager, strict=True)]

    def takes(self, cache: Cache, batch: int, length: int) -> bool:
        """Says whether a pass of this shape is one of the runner's steps. Hooks must see a prompt as it is."""
        if cache is not self._cache or torch.is_grad_enabled() or not any(self._devices) or has_uncommitted(cache):
            return False
        return length == 1 or (
            batch == 1 and length <= MOST_STEP_TOKENS and (all(self._devices) or is_recording(cache))
        )

    def admit(self, cache: Cache, batch: int, length: int, hooked: bool) -> bool:
        """Says whether `run` takes this pass, and moves the cache into the pool or out of it to suit."""
        if hooked or not self.takes(cache, batch, length):
            if self._pooled is not None and cache is self._pooled.cache:
                self._release()
            return False
        pooled, size = self._pooled, next(size for size in STEP_SIZES if size >= length)
        if pooled is None or pooled.released or pooled.rows != batch or pooled.length + size > pooled.capacity:
            self._release()
            if not fits_a_pool(cache, (layout := self.layout()).layers):
                self._cache = None
                return False
            past = cached_tokens(cache)
            pool, large = self._pool_for(layout, batch, past + size + min(self._expected, max(1024, past // 8)))
            self._pooled = PooledCache(cache, pool, batch, past, large)
        return True

    def layout(self) -> PoolLayout:
        decoder, layers = self._decoder, []
        for layer in decoder.layers:  # another pipeline stage's has no modules
            device = running_device(layer.input_layernorm) if hasattr(layer, "self_attn") else decoder.device
            layers.append((getattr(layer, "self_attn", layer).cached, device))
        return PoolLayout(tuple(layers), decoder.dtype, computed_type(layers[0][1], decoder.dtype))

    def _pool_for(self, layout: PoolLayout, rows: int, tokens: int) -> tuple[Pool, bool]:
        """Gives a pool with room for these rows, and whether it is too large to keep."""
        pool, pages = self.pool, rows * -(-tokens // PAGE)
        if pool is not None and pool.layout == layout and pool.slots >= rows and pool.pages >= pages:
            return pool, False
        first_slots, first_pages = first_size(self._decoder, layout)
        roomy = max(first_pages, 1 << (pages - 1).bit_length(), pool.pages if pool else 0)
        roomy, slots = self._peers.largest([roomy, max(first_slots, rows, pool.slots if pool else 0)])
        large = self._peers.any(too_large_to_keep(layout, slots, roomy))
        if pool is not None:  # the graphs would keep it alive. Otherwise they are the schedulers', and stay.
            self.pool = pool = None
            self.forget()
        self.pool = Pool(layout, rows, pages) if large else Pool(layout, slots, roomy)
        return self.pool, large

    def rows_with_room(self, slots: int, pages: int, most_pages: int) -> PagedRows:
        """Gives the schedulers' rows, with so many slots and pages free. Their pool doubles, within `most_pages`."""
        if self.rows is None or (self.rows.is_empty and self.rows.pool.layout != self.layout()):
            self.rows = PagedRows(Pool(self.layout(), 1, 1))
        rows, pool = self.rows, self.rows.pool
        if len(rows.free_slots) < slots or len(rows.free_pages) < pages:
            first_slots, first_pages = self._peers.largest(first_size(self._decoder, pool.layout))
            slots = pool.slots if len(rows.free_slots) >= slots else max(first_slots, 2 * pool.slots - 1, 2)
            needed = pool.pages + pages - len(rows.free_pages)
            roomy = min(max(first_pages, 1 << (needed - 1).bit_length()), most_pages)
            pages = pool.pages if needed <= pool.pages else max(needed, roomy)
            self.forget()
            if self._cache is None:  # without its graphs, `generate`'s pool would only keep experts out
                self.pool = None
            added = partial(pool.layout.nbytes, slots - pool.slots, pages - pool.pages)
            make_room(self._decoder, lambda device: self.kept_on(device) + added(device))
            rows.grow(slots, pages)
        return rows

    def leave(self, seat: Seat) -> None:
        assert self.rows is not None
        self.rows.remove(seat)
        if self.rows.is_empty and too_large_to_keep((pool := self.rows.pool).layout, pool.slots, pool.pages):
            self.rows = None
            self.forget()

    def _release(self, kept: bool = True) -> None:
        if (pooled := self._pooled) is not None:
            self._pooled = None
            pooled.release(kept)
            if len(pooled.pool.held) < len(pooled.layers):  # it has given its memory back
                self.pool = None
                self.forget()

    def run(self, work: LayerPass) -> _Result:
        """Runs the layers on a scheduler's step, or on a pass that `admit` has taken."""
        assert self._appearance is not None
        self._look(self._appearance.has_new_hooks())
        return self._run_rows(work, work.cache) if isinstance(work.cache, RowStep) else self._run_pooled(work)

    def _run_pooled(self, work: LayerPass) -> _Result:
        pooled, step = self._pooled, work.layout
        assert pooled is not None and isinstance(step, Step)  # noqa: PT018
        rows, tokens = work.states[0].shape[:2]
        size = next(size for size in STEP_SIZES if size >= tokens) if all(self._devices) else tokens
        tentative = tokens > 1 and is_recording(pooled.cache)

        real = step.real
        if size > 1:
            real = _filled(work.states[0].new_ones(rows, tokens, dtype=torch.bool) if real is None else real, size)
        visible = None if step.visible is None else _filled(step.visible[:, : pooled.length + tokens], pooled.capacity)
        states, arguments = work.states, work.arguments
        if size > tokens:
            states, arguments = tree_map_only(Tensor, lambda x: _filled(x, size), (states, arguments))

        pooled.in_a_step = not tentative
        inputs = _Inputs(arguments, pooled.describe(size), visible, real)
        result, commit = self._step(work, weakref.proxy(pooled), states, inputs, tentative)
        pooled.length, pooled.in_a_step = pooled.length + tokens, False
        if tentative:
            pooled.tentative, pooled.commit = tokens, lambda kept: commit([0], [kept])
        return tree_map_only(Tensor, lambda x: x[:, :tokens], result) if size > tokens else result

    def _run_rows(self, work: LayerPass, step: RowStep) -> _Result:
        width = max(len(seat.pages) for seat in step.seats)
        if any(self._devices):
            width = min(max(_LISTED_PAGES, 1 << (width - 1).bit_length()), step.pool.pages)
        inputs = _Inputs(work.arguments, step.describe(width), None, step.real)
        held: Any = weakref.proxy(step)
        result, commit = self._step(work, held, work.states, inputs, step.tokens > 1)
        step.commit = partial(commit, [seat.slot for seat in step.seats])
        return result

    def _step(
        self, work: LayerPass, held: PooledCache | RowStep, states: States, inputs: _Inputs, tentative: bool
    ) -> tuple[_Result, Callable[[Sequence[int], Sequence[int]], None]]:
        """Gives the result, and for a tentative step what commits it, given the rows' slots and their kept tokens."""
        tensors, size = tensors_in((states, inputs)), states[0].shape[1]
        shapes = tuple((x.shape, x.dtype, x.device) for x in tensors)
        kind = inputs.visible is None, tentative, tuple(work.wanted), work.kind, torch.is_inference_mode_enabled()
        if (capture := self.captures.get(key := (held.pool, shapes, *kind))) is not None:
            self.captures.move_to_end(key)
            result, recorded = capture.replay(tensors), capture.recorded
        elif self.failed or self._resting or not any(self._devices):
            eager, recorded = [None] * len(self._devices), {}
            result = _Layers(self._decoder, eager, SEPARATE, held.pool, work, tentative, recorded, states, inputs).run()
        else:
            passed = replace(work, states=(), arguments={}, cache=None)
            layers = partial(_Layers, self._decoder, self._devices, self._project, held.pool, passed, tentative)
            changed = held.states(size, (index for index, device in enumerate(self._devices) if device))
            result, recorded, capture = self._capture(lambda *given: layers(*given).run(), (states, inputs), changed)
            if capture is not None:
                self.captures[key] = capture
        return result, partial(self._commit, held, capture, recorded, size)

    def _commit(
        self,
        held: PooledCache | RowStep,
        step: _Capture | None,
        recorded: dict[int, KdaInputs],
        size: int,
        slots: Sequence[int],
        kept: Sequence[int],
    ) -> None:
        """Enters the first so many tokens of each row of a tentative step into KDA's states."""
        with torch.device("cpu"):
            inputs = torch.arange(size) < torch.tensor(kept).unsqueeze(1), torch.tensor(slots, dtype=torch.int32)
        if step is None or not all(self._devices):
            _enter(held.pool, recorded, *inputs)
        elif step.commit is not None:
            step.commit.replay(inputs)
        elif self._peers.any(bool(recorded)):
            enter = partial(_enter, held.pool, step.recorded)
            step.commit = self._capture(lambda _, *given: enter(*given), inputs, held.states(0, recorded))[2]

    def _capture(
        self, function: Callable[..., Any], inputs: Any, states: list[Tensor]
    ) -> tuple[Any, dict[int, KdaInputs], _Capture | None]:
        """Runs `function(recorded, *inputs)` eagerly, and then makes graphs of it, if all ranks can.

        It gives the eager result, what that recorded, and the capture. `states` are all that the graphs change.
        """
        device = next(filter(None, self._devices))
        with torch.inference_mode(False):  # a commit may be outside it
            static = tree_map_only(Tensor, lambda x: x.to(device if x.is_cpu else x.device, copy=True), inputs)
        capture, trace, recorded = (
            _Capture(Graphs(self._graph_pools), tensors_in(static)),
            Trace(),
            dict[int, KdaInputs](),
        )
        if self._peers.meshes:  # whoever else still holds them
            before_process_groups_end(capture.graphs.close)
        offloaded = [experts.hot for experts in self._decoder._offloaded]
        try:
            before = cloned(states)
        except torch.OutOfMemoryError as error:  # the step itself may still find room
            before, trace.obstacle = [], error
        with _without_cached_casts():
            result = trace.run(partial(function, recorded, *cloned(static)))
            chosen = _take_choices(offloaded)
            try:
                trace.cut_alike(partial(self._peers.largest, in_stage=True))
                self._make_way(len(trace.calls) + len(trace.cuts) + 1)
                record = partial(capture.graphs.record, partial(function, capture.recorded, *static), trace)
                check = partial(self._in_step, partial(capture.graphs.check, trace, result, states, before))
                # To NCCL and HCCL recording is itself collective, so no rank starts unless all will.
                if not (self._all_can(trace.raise_obstacle) and self._all_can(record, True) and self._all_can(check)):
                    return result, recorded, None
            finally:
                capture.chosen = _take_choices(offloaded)
                for layer, experts in chosen:
                    layer.chosen = experts
        return result, recorded, capture

    def _make_way(self, graphs: int) -> None:
        """Drops the shapes that were used longest ago, until so many graphs more are within the budget."""
        while self.captures:
            held = sum(len(x.graphs) for y in self.captures.values() for x in (y, y.commit) if x is not None)
            if not self._peers.any(held + graphs > MOST_GRAPHS or len(self.captures) >= _MOST_SHAPES):
                return
            self.captures.popitem(last=False)
        self._graph_pools.clear()  # torch does not capture into a pool whose graphs are all gone, as after a Ctrl-C

    def _in_step(self, check: Callable[[], None]) -> None:
        """Runs `check`, and ends this rank if it alone fails.

        A rank that breaks its first replay off cannot vote, since the others wait for its graph's collectives.
        """
        try:
            check()
        except Exception as error:
            if self._peers.meshes and not isinstance(error, NotCapturable):
                end_if_abandoned(error)
                if not self._peers.failed_alike():
                    end_rank(f"alone could not replay a step, so all ranks must start again. {error}", error)
            raise

    def _all_can(self, function: Callable[[], None], records: bool = False) -> bool:
        """Runs `function`, and says whether it worked on all ranks.

        If it fails on any rank, all go on eagerly: for this call after a lack of memory, and otherwise for good. It is
        also for good if it `records` and fails on only some, whose later captures would not pair up.
        """
        error: Exception | None = None
        try:
            function()
        except Exception as raised:  # drivers and other people's modules each fail in their own way
            error = raised
        votes = error is not None, error is not None and not out_of_memory(error), records and error is None
        failed, lasting, ahead = self._peers.largest(votes)
        if failed:
            self.forget()
            self.failed, self._resting, self._cache = bool(lasting or ahead), True, None
            reason = summary(error or NotCapturable("another rank cannot capture"))
            warnings.warn(f"Decoding goes on without captured graphs, which is slower: {reason}", RuntimeWarning, 2)
        return not failed


class _Layers:
    """One run of a step through the layers, in the form that is traced and recorded."""

    def __init__(
        self,
        decoder: PreTrainedModel,
        devices: Sequence[torch.device | None],
        project: Projections,
        pool: Pool,
        work: LayerPass,
        tentative: bool,
        recorded: dict[int, KdaInputs],
        states: States,
        inputs: _Inputs,
    ) -> None:
        self.layers, self.devices, self.project, self.inputs = decoder.layers, devices, project, inputs
        self.pool, self.recorded, (self.rows, self.tokens) = pool, recorded if tentative else None, states[0].shape[:2]
        # A hidden state may be read with the weights of a layer that is on the next device, or hooked.
        read = work.read if all(devices) and len(set(devices)) == 1 else work.read and partial(graph_break, work.read)
        self.work, self.shares = replace(work, states=states, read=read), work.layout.shares
        self.paged: dict[str, Any] = {}

    def run(self) -> _Result:
        try:
            return self.work.run(partial(self._call, index) for index in range(len(self.layers)))
        finally:
            del self.work

    def _arguments(self, inputs: _Inputs, project: Projections) -> dict[str, Any]:
        step = Step(inputs.visible, inputs.real, self.shares, project, paged=True)
        return {
            "layout": step,
            "cache": PagedStep(self.pool, inputs.rows, self.rows, self.tokens, self.recorded),
            **inputs.arguments,
        }

    def _call(self, index: int, *states: Any, **_: Any) -> States:
        if (device := self.devices[index]) is None:
            return graph_break(
                self._eagerly, self.layers[index], self.pool.layout.layers[index][1], states, self.inputs
            )
        if any(x.device != device for x in tensors_in((states, self.inputs))):
            (states, self.inputs), self.paged = graph_break(_moved, (states, self.inputs), device), {}
        self.paged = self.paged or self._arguments(self.inputs, self.project)
        return self.layers[index](*states, **self.paged)

    def _eagerly(self, layer: nn.Module, device: torch.device, states: States, inputs: _Inputs) -> States:
        """Runs on copies, since a hook may keep what it is shown, and a replay overwrites the graphs' tensors."""
        states, inputs = tree_map_only(Tensor, lambda x: x.to(device, copy=True), (states, inputs))
        return layer(*states, **self._arguments(inputs, SEPARATE))


def _enter(pool: Pool, recorded: dict[int, KdaInputs], real: Tensor, slots: Tensor) -> None:
    for index, inputs in recorded.items():
        if real.device != (device := pool.layout.layers[index][1]):
            real, slots = graph_break(_moved, (real, slots), device)
        window, state = pool[index]
        inputs._replace(real=real).run(window, state, slots)


def _take_choices(layers: list[Any]) -> list[tuple[Any, Tensor]]:
    chosen = [(layer, layer.chosen) for layer in layers if layer.chosen is not None]
    for layer, _ in chosen:
        layer.chosen = None
    return chosen


def _moved(tree: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(device), tree)


def _filled(x: Tensor, size: int) -> Tensor:
    """Adds zeros along the tokens, which are the second axis."""
    return x if x.shape[1] == size else F.pad(x, (0, 0) * (x.dim() - 2) + (0, size - x.shape[1]))


@contextmanager
def _without_cached_casts() -> Iterator[None]:
    """Turns autocast's cache off. A graph would read its copy of a weight long after that was freed."""
    enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)
