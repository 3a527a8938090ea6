"""Every process of test_ranks.py's server starts with this. It forbids pickles, and makes the second rank load late."""

import sys
import time
from datetime import timedelta

import torch.distributed.distributed_c10d as c10d
from transformers import PreTrainedModel

stock = PreTrainedModel.from_pretrained.__func__


def refuse(*_, **__):
    raise AssertionError("A pickle crossed a socket")


def load_late(*arguments, **options):
    """A new group's half hour then lasts one second."""
    model = stock(*arguments, **options)
    c10d._get_default_timeout = lambda _: timedelta(seconds=1)
    time.sleep(4 * c10d.get_rank())
    print("The second rank is late", flush=True, file=sys.stderr)
    return model


c10d._object_to_tensor = c10d._tensor_to_object = refuse
PreTrainedModel.from_pretrained = classmethod(load_late)
