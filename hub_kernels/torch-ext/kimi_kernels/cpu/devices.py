"""The PCI addresses of the ranks' devices, by which sysfs knows their NUMA nodes."""

from __future__ import annotations

import ctypes
import os

import torch

_DCMI = "libdcmi.so"  # the management library of Ascend's driver. CANN itself tells an address only from 9.2.


def pci_addresses(count: int) -> list[str]:
    """Gives the addresses of the first `count` devices that this process sees, or none if any is unknown."""
    try:
        found = _of_npus(count) if hasattr(torch, "npu") else _of_gpus(count)
    except (AttributeError, OSError, ValueError):  # no driver, or one that does not say
        return []
    return ["{:04x}:{:02x}:{:02x}.{:x}".format(*numbers) for numbers in found] if len(found) == count else []


def _of_gpus(count: int) -> list[tuple[int, ...]]:
    devices = map(torch.cuda.get_device_properties, range(min(count, torch.cuda.device_count())))
    return [(x.pci_domain_id, x.pci_bus_id, x.pci_device_id, 0) for x in devices]


def _of_npus(count: int) -> list[tuple[int, ...]]:
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    driver, found = ctypes.CDLL(_DCMI), list[tuple[int, ...]]()
    if driver.dcmi_init():
        return []
    for logical in [int(word) for word in visible.split(",")][:count] if visible else range(count):
        card, chip = ctypes.c_int(), ctypes.c_int()
        info = (ctypes.c_int32 * 16)()  # dcmi_pcie_info_all: four ids, then domain, bus, device and function
        if driver.dcmi_get_card_id_device_id_from_logicid(ctypes.byref(card), ctypes.byref(chip), logical):
            return []
        if driver.dcmi_get_device_pcie_info_v2(card, chip, info):
            return []
        found.append(tuple(info[4:8]))
    return found
