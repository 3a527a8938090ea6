"""The cores that each rank takes, on a mock host of eight NUMA nodes with 24 cores each."""

import math
import os
import platform
import subprocess
from types import SimpleNamespace

import pytest
import torch

from kimi_hf.ops.kernel_loader import load_host_build

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="reads Linux's files")

BUSES = [0xC1, 0xC2, 0x81, 0x82, 0x01, 0x02, 0x41, 0x42]
NEAR = [6, 6, 4, 4, 0, 0, 2, 2]  # two devices to each socket, and none on its second node
# Stands for Ascend's management library. A card has two chips, and the cards are numbered from 10.
DCMI = """
struct info { unsigned ids[4]; int domain; unsigned bus, device, function; unsigned char reserved[32]; };
static int ready;
int dcmi_init(void) { return !(ready = 1); }
int dcmi_get_card_id_device_id_from_logicid(int *card, int *chip, unsigned logical) {
  *card = 10 + logical / 2, *chip = logical % 2;
  return ready && logical < 8 ? 0 : -8001;
}
int dcmi_get_device_pcie_info_v2(int card, int chip, struct info *info) {
  *info = (struct info){{0x19e5, 0x19e5, 0xd802, 0x3000}, 0, (unsigned[]){BUSES}[2 * (card - 10) + chip]};
  return 0;
}
"""


def nodes(*numbers):
    return [list(range(24 * node, 24 * node + 24)) for node in numbers]


@pytest.fixture(scope="module")
def dcmi(tmp_path_factory):
    library, buses = tmp_path_factory.mktemp("driver") / "libdcmi.so", ",".join(map(str, BUSES))
    command = ["cc", "-shared", "-fPIC", f"-DBUSES={buses}", "-xc", "-", "-o", library]
    subprocess.run(command, input=DCMI, text=True, check=True)
    return str(library)


@pytest.fixture
def cpu(monkeypatch, tmp_path):
    cpu = load_host_build().cpu
    for node in range(8):
        (folder := tmp_path / f"devices/system/node/node{node}").mkdir(parents=True)
        (folder / "cpulist").write_text(f"{24 * node}-{24 * node + 23}\n")
        distances = [10 if other == node else 12 if other // 2 == node // 2 else 24 for other in range(8)]
        (folder / "distance").write_text(" ".join(map(str, distances)) + "\n")
    place_devices(tmp_path, NEAR)
    monkeypatch.setattr(cpu.topology, "_SYS", tmp_path)
    monkeypatch.setattr(cpu.topology, "cpu_quota", lambda: math.inf)
    monkeypatch.setattr(cpu.devices, "_DCMI", str(tmp_path / "no driver"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(192)))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    return cpu


def place_devices(tree, near):
    for bus, node in zip(BUSES, near, strict=True):
        (folder := tree / f"bus/pci/devices/0000:{bus:02x}:00.0").mkdir(parents=True, exist_ok=True)
        (folder / "numa_node").write_text(f"{node}\n")


@pytest.fixture
def shares(cpu, monkeypatch):
    def of_rank(rank, ranks):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
        return cpu.topology.own_cores()[0]

    return lambda ranks: [of_rank(rank, ranks) for rank in range(ranks)]


@pytest.fixture(params=["npu", "cuda"])
def devices(request, cpu, dcmi, monkeypatch):
    if request.param == "npu":
        monkeypatch.setattr(torch, "npu", SimpleNamespace(), raising=False)
        monkeypatch.setattr(cpu.devices, "_DCMI", dcmi)
    else:
        gpus = [SimpleNamespace(pci_domain_id=0, pci_bus_id=bus, pci_device_id=0) for bus in BUSES]
        monkeypatch.setattr(torch.cuda, "device_count", gpus.__len__)
        monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)


@pytest.mark.parametrize(
    ("allowed", "parents", "rank", "quota", "expected", "threads"),
    [
        (range(192), range(192), None, math.inf, nodes(*range(8)), 186),
        (range(192), range(192), 5, math.inf, [range(60, 72)], 12),
        (range(20, 60), range(20, 60), None, math.inf, [range(20, 24), range(24, 48), range(48, 60)], 39),
        (range(192), range(192), 15, 64, [range(180, 192)], 4),
        (range(48, 54), range(192), 5, math.inf, [range(48, 54)], 6),  # its launcher has bound it
        (range(4), range(4), 8, math.inf, [[2]], 1),  # fewer cores than ranks
    ],
)
def test_the_cores_that_a_process_takes(cpu, monkeypatch, allowed, parents, rank, quota, expected, threads):
    monkeypatch.setattr(cpu.topology, "cpu_quota", lambda: quota)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(parents if process else allowed))
    monkeypatch.setenv("LOCAL_RANK", str(rank or 0))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1" if rank is None else "16")
    assert cpu.topology.own_cores() == (list(map(list, expected)), threads)


def test_each_rank_stays_on_its_devices_socket(devices, shares):
    assert shares(8) == [nodes(node) for node in (6, 7, 4, 5, 0, 1, 2, 3)]


def test_ranks_near_one_node_divide_it(devices, shares, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {core for node in nodes(*NEAR) for core in node})
    starts = [24 * node + 12 * (rank % 2) for rank, node in enumerate(NEAR)]
    assert shares(8) == [[list(range(start, start + 12))] for start in starts]


@pytest.mark.parametrize("ranks", range(1, 9))
def test_every_core_has_one_rank_and_the_shares_are_equal(devices, shares, ranks):
    found = [[core for node in share for core in node] for share in shares(ranks)]
    assert sorted(core for share in found for core in share) == list(range(192))
    assert {len(share) for share in found} <= {192 // ranks, -(-192 // ranks)}


@pytest.mark.parametrize("devices", ["npu"], indirect=True)
def test_only_the_visible_npus_count(devices, shares, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "1,3,5,7")
    assert shares(4) == [nodes(node, node + 1) for node in NEAR[1::2]]


@pytest.mark.parametrize(("ranks", "near"), [(8, [-1] * 8), (8, [*NEAR[:7], -1]), (16, NEAR)])
def test_ranks_take_the_cores_in_order_unless_every_device_names_its_node(devices, shares, tmp_path, ranks, near):
    place_devices(tmp_path, near)
    assert shares(ranks) == [[list(range(start, start + 192 // ranks))] for start in range(0, 192, 192 // ranks)]


def test_npus_without_the_drivers_library_take_the_cores_in_order(shares, monkeypatch):
    monkeypatch.setattr(torch, "npu", SimpleNamespace(), raising=False)
    assert shares(8) == [nodes(node) for node in range(8)]
