"""What tells checkpoints apart is read without their whole tensors."""

from dataclasses import replace

import torch

from kimi_hf.checkpoint.files import Checkpoint, Source
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.support import read_tensors


def test_an_unmapped_checkpoint_gives_them_without_reading_a_tensor():
    opened, whole = Checkpoint.open(Source(str(MODEL_FOLDER)), mapped=False), read_tensors(MODEL_FOLDER)
    unreadable = replace(opened, tensors={name: replace(x, source=None) for name, x in opened.tensors.items()})
    rows = dict(unreadable.first_rows(whole))
    assert rows.keys() == whole.keys()
    assert all(torch.equal(rows[name], (x[0] if x.dim() > 1 else x).flatten()) for name, x in whole.items())
