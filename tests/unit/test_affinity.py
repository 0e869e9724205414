"""Which NICs may reach into which GPU, in made-up PCIe trees."""

from types import SimpleNamespace

import pytest

from gpuferry._shared.gpu import driver as drivers
from gpuferryd.config.settings import Settings
from gpuferryd.transports.rdma import affinity
from gpuferryd.transports.rdma.topology import Place

INFO = drivers.load().gpus[0]
GPU = SimpleNamespace(name=INFO.uuid, pci=INFO.pci)
PLACES = {
    "pxb": Place(("pci0", "port", "switch", "b", "nic"), "0"),
    "phb": Place(("pci0", "other", "nic"), "0"),
    "node": Place(("pci1", "port", "nic"), "0"),
    "sys": Place(("pci2", "port", "nic"), "1"),
    "soft": Place(),
}
NICS = [SimpleNamespace(name=f"{it}:1", device=it, place=place) for it, place in PLACES.items()]


@pytest.fixture(autouse=True)
def gpu_behind_a_switch(monkeypatch):
    place = Place(("pci0", "port", "switch", "a", "gpu"), "0")
    monkeypatch.setattr(affinity, "_place", lambda _: place)


def allowed(**settings):
    found = affinity.Affinity(Settings(**settings), NICS)
    return [nic.device for nic in NICS if not found.why_too_far(GPU, nic)]


def test_gpudirect_stops_at_the_set_distance():
    assert allowed() == ["pxb", "soft"]
    assert allowed(gpudirect_distance="PHB") == ["pxb", "phb", "soft"]
    assert allowed(gpudirect_distance="node") == ["pxb", "phb", "node", "soft"]
    assert allowed(gpudirect_distance="sys") == list(PLACES)
    reason = affinity.Affinity(Settings(), NICS).why_too_far(GPU, NICS[2])
    assert reason == "node:1 is at node from the GPU, and gpudirect_distance is pxb"


@pytest.mark.parametrize("name", ["0", INFO.uuid, INFO.pci, f"0000{INFO.pci.upper()}"])
def test_the_setting_overrules_the_tree(name):
    assert allowed(rdma_gpu_nics=f"{name}=sys, {name}=node:1") == ["node", "sys"]


def test_a_wrong_entry_is_named(caplog):
    assert allowed(rdma_gpu_nics="99=sys,0=mlx5_9") == allowed()
    assert caplog.messages == [f"rdma_gpu_nics: {it!r} is not here" for it in ("99", "mlx5_9")]
    with pytest.raises(ValueError, match="'mlx5_0' is not GPU=DEVICE"):
        Settings(rdma_gpu_nics="mlx5_0")
