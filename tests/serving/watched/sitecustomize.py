"""Every process of test_ranks.py's server starts with this. It forbids pickles, and makes the second rank load late."""

import os
import sys
import time
from datetime import timedelta

import torch.distributed.distributed_c10d as c10d


def refuse(*_, **__):
    raise AssertionError("A pickle crossed a socket")


c10d._object_to_tensor = c10d._tensor_to_object = refuse
stock_timeout = c10d._get_default_timeout


def note_loading(event, arguments):
    """From the first look at the weights on, a new group's half hour is one second."""
    opens_weights = event == "open" and str(arguments[0]).endswith(".safetensors")
    if opens_weights and c10d.is_initialized() and c10d._get_default_timeout is stock_timeout:
        c10d._get_default_timeout = lambda _: timedelta(seconds=1)
        time.sleep(4 * int(os.environ["RANK"]))


sys.addaudithook(note_loading)
