"""Compares a checkpoint's headers with the model, before any weight is read.

Left to itself, transformers fills a missing tensor with random values and carries on.
"""

import re
from collections.abc import Callable, Iterable
from math import prod
from pathlib import Path

from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel

from .conversion_kimi_k3 import release_shapes

_SHOWN = 5


def verify_tensors(
    model: PreTrainedModel, files: Iterable[str], rename: Callable[[str], str] = str, check_shapes: bool = True
) -> dict[str, tuple[str, str]]:
    """Raise ValueError unless the files hold each of the model's tensors once, in its shape, and nothing else.

    Returns the file and the key of each, by the name that `release_shapes` gives it.
    """
    stored = _read_headers(files, rename)
    problems, locations = [], {}
    for name, tensor in model.state_dict().items():
        # With `save_original_format=False`, experts are stored stacked.
        parts = [(name, tuple(tensor.shape))] if _bare(name) in stored else release_shapes(name, tensor.shape)
        for part, shape in parts:
            if (entry := stored.pop(_bare(part), None)) is None:
                if name not in model.all_tied_weights_keys:
                    problems.append(f"{part} is missing")
                continue
            file, key, stored_shape, dtype = entry
            if stored_shape == shape:
                locations[part] = file, key
            if part.endswith(".A_log") and prod(stored_shape) >= shape[0]:
                with safe_open(file, "pt") as tensors:
                    if tensors.get_tensor(key).flatten()[shape[0] :].any():
                        problems.append(f"{key} has values beyond the {shape[0]} heads of the config")
            elif stored_shape != shape and check_shapes:
                problems.append(
                    f"{key} is {list(stored_shape)} in {Path(file).name}; the config calls for {list(shape)}"
                )
            elif (dtype == "U8") == tensor.is_floating_point() or not dtype.startswith(
                ("U8", "F16", "BF16", "F32", "F64")
            ):
                problems.append(f"{key} has the type {dtype} in {Path(file).name}; the config calls for {tensor.dtype}")

    ignored = model._keys_to_ignore_on_load_unexpected or ()
    unused = (key for _, key, _, _ in stored.values() if not any(re.search(pattern, key) for pattern in ignored))
    problems += [f"{key} has no place in the model" for key in unused]
    if problems:
        more = f"; and {len(problems) - _SHOWN} more" if len(problems) > _SHOWN else ""
        raise ValueError(f"The checkpoint does not match its config: {'; '.join(problems[:_SHOWN])}{more}")
    return locations


def _bare(name: str) -> str:
    """The same for a tensor of the whole model, the language model or its decoder."""
    return name.removeprefix("language_model.").removeprefix("model.")


def _read_headers(
    files: Iterable[str], rename: Callable[[str], str]
) -> dict[str, tuple[str, str, tuple[int, ...], str]]:
    stored: dict[str, tuple[str, str, tuple[int, ...], str]] = {}
    for file in files:
        if not file.endswith(".safetensors"):
            raise ValueError(f"{file} is not a safetensors file, and kimi-hf does not unpickle weights")
        try:
            with safe_open(file, "pt") as tensors:
                for key in tensors.keys():  # noqa: SIM118 - not a mapping
                    if (name := _bare(rename(key))) in stored:
                        raise ValueError(f"{key} is in both {stored[name][0]} and {file}")
                    header = tensors.get_slice(key)
                    stored[name] = file, key, tuple(header.get_shape()), header.get_dtype()
        except SafetensorError as error:
            with open(file, "rb") as stream:
                pointer = stream.read(64).startswith(b"version https://git-lfs")
            cause = "a Git LFS pointer; run `git lfs pull`" if pointer else f"truncated or damaged ({error})"
            raise ValueError(f"{file} is {cause}") from error
    return stored
