"""Runs `kimi-hf convert`, and reads what it wrote."""

import contextlib
import io
import json
from pathlib import Path

import torch

from kimi_hf.cli.main import main
from kimi_hf.formats.modelslim import W4A8Dynamic, W8A8Dynamic
from kimi_hf.formats.mxfp4 import Mxfp4
from tests.formats.builders import DESCRIPTION, read_weights


def run(*arguments):
    """The exit status, standard output and standard error."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        return main(["convert", *map(str, arguments)]), out.getvalue(), err.getvalue()


def convert(source, folder, target, *options):
    status, out, err = run(source, folder, "--to", target, *options)
    assert (status, err) == (0, "")
    return out


def refusal(source, folder, target, *options):
    status, _, err = run(source, folder, "--to", target, *options)
    assert (status, len(err.splitlines())) == (1, 1), err
    return err


def read_json(path):
    return json.loads(Path(path).read_text())


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def expanded(folder):
    """A converted folder's weights in float32."""
    tensors, tags = read_weights(folder), read_json(folder / DESCRIPTION) if (folder / DESCRIPTION).exists() else {}
    for key in [key for key in tensors if key.endswith(".weight_scale")]:
        name = key.removesuffix("weight_scale")
        form = {"W4A8_DYNAMIC": W4A8Dynamic(), "W8A8_DYNAMIC": W8A8Dynamic(), None: Mxfp4()}[tags.get(key)]
        held = {leaf: tensors.pop(name + leaf) for leaf in form.layout(2, 32)}
        tensors[f"{name}weight"] = form.expand(held, held["weight"].shape[1] if tags else 0, torch.float32)
    return {name: tensor.float() for name, tensor in tensors.items()}
