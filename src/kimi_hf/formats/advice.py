"""Advises a format for the serving engines on this host."""

import re

import torch

from ..ops.ascend_host import has_ascend_driver

_MXFP4_CHIPS = re.compile(r"Ascend ?9[56]0", re.IGNORECASE)


def format_for_host() -> str:
    """Gives the `--to` of `kimi-hf convert`. Of Ascend's chips, only the 950 and later multiply MXFP4."""
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is not None and device.type == "npu":
        return "mxfp4" if _MXFP4_CHIPS.match(torch.get_device_module(device).get_device_name(0)) else "w4a8"
    return "w4a8" if has_ascend_driver() else "mxfp4"  # where torch does not see the chip, what all of them read
