"""Says which hardware the kernels are for. A build has the folder of one kind, and the source has all three."""

from importlib import import_module
from pathlib import Path

import torch

_PRESENT = [name for name in ("cann", "cuda", "cpu") if Path(__file__).with_name(name).is_dir()]
_HERE = "cann" if hasattr(torch, "npu") else "cuda" if torch.cuda.is_available() else "cpu"

NAME = _HERE if _HERE in _PRESENT else _PRESENT[0]
target = None if NAME == "cpu" else import_module(f".{NAME}.target", __package__)  # its tile sizes
