"""Rank 0 of 16, loaded through `from_pretrained` from sparse files with real headers, and then given random weights.

The other ranks are torch's fake process group, so collectives cost nothing and nobody is waited for.
"""

import base64
import itertools
import json
import os
import string
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM, DistributedConfig

from kimi_hf import KimiK3Config, KimiK3ImageProcessor, KimiK3Processor, KimiK3Tokenizer
from kimi_hf.checkpoint import writing
from kimi_hf.experts.routed_experts import routed_experts
from kimi_hf.experts.spec import empty_stacks
from kimi_hf.experts.store import entry_in, packed_size
from kimi_hf.parallel import mirror, mirrored_model, supervisor
from kimi_hf.parallel.launcher import Rank
from kimi_hf.parallel.placement import ExpertFiles
from kimi_hf.parallel.ranks import Peers
from kimi_hf.processing.vocabulary import NUM_SPECIAL_IDS

from .deep_model import deep_config
from .measuring import backend, release_memory
from .routing import fill_packed, fill_weights

RANKS, CORES, DEVICE_MEMORY = 16, 12, 64 << 30
_CHAT_WORDS = ("message", " role", '="', "user", "assistant", "response", "think")
_SHARD = 16 << 30
_TYPES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32", torch.uint8: "U8", torch.int8: "I8"}
_TYPES |= {torch.int32: "I32", torch.int64: "I64"}


def release_config(layers: int = 93) -> KimiK3Config:
    return KimiK3Config(text_config=deep_config(layers), vision_config={"qkv_hidden_size": 1536})


def processor_for(config) -> KimiK3Processor:
    """Makes a processor with the config's number of tokens: bytes, the chat's words, and ever longer made-up ones."""
    size = config.get_text_config().vocab_size - NUM_SPECIAL_IDS
    letters = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(1))
    words = (start + "".join(x) for x in itertools.chain.from_iterable(letters) for start in (" ", ""))
    texts = [*(x[:end] for x in _CHAT_WORDS for end in range(2, len(x) + 1)), *itertools.islice(words, size)]
    ranks = zip(range(size), dict.fromkeys([*(bytes([x]) for x in range(256)), *map(str.encode, texts)]), strict=False)
    with tempfile.NamedTemporaryFile("w") as file:
        file.writelines(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in ranks)
        file.flush()
        return KimiK3Processor(KimiK3ImageProcessor(), KimiK3Tokenizer(file.name))


def outline(config) -> torch.nn.Module:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _write_sparse(path: Path, tensors: dict[str, Tensor]) -> None:
    """Writes a safetensors file in which tensors on the meta device leave holes."""
    header, end = {}, 0
    for name, x in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        header[name] = {"dtype": _TYPES[x.dtype], "shape": x.shape, "data_offsets": [end, end := end + x.nbytes]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        start = file.write(struct.pack("<Q", len(text)) + text)
        for name, x in tensors.items():
            if not x.is_meta:
                file.seek(start + header[name]["data_offsets"][0])
                file.write(x.numpy().tobytes())
        file.truncate(start + end)


@contextmanager
def sparse_checkpoint(model, original: bool = True) -> Iterator[str]:
    """Yields a folder with the files of a model on the meta device. Unless `original`, experts are stacked."""
    with tempfile.TemporaryDirectory() as folder:
        with patch.object(writing, "write_shard", _write_sparse), patch.object(Tensor, "cpu", lambda x: x):
            writing.write_weights(model, model.state_dict(), Path(folder), _SHARD, None, original)
        model.config.save_pretrained(folder)
        yield folder


@contextmanager
def as_one_rank(ranks: int = RANKS) -> Iterator[None]:
    """Makes this process rank 0 of a fake group, with one rank's cores and device memory.

    Gathers are patched, since the fake group would gather with a launch for each rank, and exchange nothing.
    """

    def gather(whole: Tensor, own: Tensor, *_, **__) -> None:
        whole.view(ranks, *own.shape).copy_(own.detach())

    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, cores := os.sched_getaffinity(0))
        os.sched_setaffinity(0, sorted(cores)[:CORES])
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # as under torchrun
        place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1"}
        stack.enter_context(patch.dict(os.environ, place))
        stack.enter_context(patch("kimi_hf.layers.ranks.all_gather", gather))
        stack.enter_context(patch.object(dist, "all_gather_into_tensor", gather))
        stack.enter_context(patch.object(Peers, "failed_alike", lambda _: True))
        # Training's collectives. Under torch 2.10, the fake group leaves their results unwritten.
        functional = torch.library.Library("_c10d_functional", "IMPL")
        stack.callback(functional._destroy)
        for key in ("CPU", "CUDA", "PrivateUse1"):
            functional.impl("reduce_scatter_tensor", lambda x, _, size, __: x.chunk(size)[0].clone(), key)
            functional.impl("all_gather_into_tensor", lambda x, size, _: torch.cat([x] * size), key)
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        stack.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
        stack.enter_context(_with_device_memory())
        yield


@contextmanager
def _with_device_memory() -> Iterator[None]:
    """Leaves the device only as much free memory as one of the target host's has, and lets torch take no more."""
    with ExitStack() as stack:
        if hasattr(backend(), "mem_get_info"):
            release_memory()
            (free, total), used = backend().mem_get_info(), backend().memory_reserved()
            most = min(free, DEVICE_MEMORY) + used
            stack.enter_context(
                patch.object(backend(), "mem_get_info", lambda *_: (most - backend().memory_reserved(), total))
            )
            stack.callback(backend().set_per_process_memory_fraction, 1.0)
            backend().set_per_process_memory_fraction(most / total)
        yield


@contextmanager
def with_all_memory() -> Iterator[None]:
    """Lifts the limit on device memory, since the torch path needs more than the rank has to spare."""
    with ExitStack() as stack:
        if hasattr(backend(), "mem_get_info"):
            stack.callback(backend().set_per_process_memory_fraction, backend().get_per_process_memory_fraction())
            stack.callback(backend().empty_cache)
            backend().set_per_process_memory_fraction(1.0)
        yield


class _Listener(Rank):
    """Stands for another rank of `devices=`. It takes each call from its pipe, and does nothing."""

    def __init__(self, index: int, environment: dict[str, str], pipes: list[int]) -> None:
        self.index, self._report = index, tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(["cat"], stdin=pipes[0], stdout=subprocess.DEVNULL, start_new_session=True)
        dist.TCPStore(environment["MASTER_ADDR"], int(environment["MASTER_PORT"])).add(supervisor.STARTED, 1)

    def send(self, call: bytes) -> None:
        pass


_loaded = []


@contextmanager
def as_first_of_devices(model) -> Iterator[None]:
    """Makes the rank one that `devices=` has loaded. Its process group ends with it."""
    _loaded.append(model)
    with (
        patch.object(supervisor, "Rank", _Listener),
        patch.object(mirrored_model, "_KNOWN_HOOKS", (*mirrored_model._KNOWN_HOOKS, __package__)),
        mirror.closing_new_ranks(),
    ):
        mirrored_model.start_ranks(dist.get_world_size(), _take_loaded)
        yield


def _take_loaded():
    return _loaded.pop()


def _unread_slices(files, path, module, experts: range, link):
    yield range(len(experts)), empty_stacks(module.stacks, len(experts), link.device)


def load_rank(folder: str, reads: bool = True, load=AutoModelForCausalLM.from_pretrained, **options):
    """Loads the rank. It `reads` the experts only if asked to, since only the time of the load needs that."""
    with ExitStack() as stack:
        if not reads:
            stack.enter_context(patch.object(ExpertFiles, "slices", _unread_slices))
        options.setdefault("distributed_config", DistributedConfig(tp_size=dist.get_world_size()))
        return load(folder, **options)


@torch.no_grad()
def fill_rank(model) -> None:
    fill_weights(model)
    model.generation_config.eos_token_id = None  # a random token may be that one
    for hot in (module.hot for module in routed_experts(model).values() if module.hot):
        hot.budget.pin()
        cold = torch.empty(len(hot.store.buffers), packed_size(hot.like), dtype=torch.uint8, device=hot.budget.device)
        for name, stack in (*hot.stacks.items(), *entry_in(cold, hot.like).items()):
            fill_packed(name, stack)
        for buffer, values in zip(hot.store.buffers.values(), cold, strict=True):
            buffer.memory.copy_(values, non_blocking=bool(buffer.device_address))
    backend().synchronize()
