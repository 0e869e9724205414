"""The daemon's part of `gpuferry doctor`: what is wrong here, what it costs, and how to fix it."""

import os
import resource
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path

from gpuferry._shared.gpu import driver as drivers
from gpuferry.errors import Error, Unsupported
from gpuferry.v1.ferry_pb2 import DiagnoseResponse, Finding
from gpuferryd.transports.link.dialer import Dialer
from gpuferryd.transports.rdma import verbs
from gpuferryd.transports.rdma.fabric import RdmaFabric
from gpuferryd.transports.rdma.nic import Nic
from gpuferryd.transports.rdma.rails import Rails
from gpuferryd.transports.rdma.registration_methods import takes_dma_bufs

_BY_TCP = "Transfers between nodes go by TCP, which is slower and takes several cores."
_STAGED = "Without nvidia-peermem too, RDMA bounces GPU memory through the host."
_CAP_IPC_LOCK = 1 << 14


def _good(subject: str, detail: str) -> Finding:
    return Finding(subject=subject, detail=detail)


def _bad(subject: str, detail: str, cost: str, fix: str, broken: bool = False) -> Finding:
    return Finding(subject=subject, detail=detail, cost=cost, fix=fix, broken=broken)


class Doctor:
    """Makes no GPU context and moves no client's bytes, so it is safe on a busy node."""

    def __init__(self, fabric: RdmaFabric, dialer: Dialer) -> None:
        self._fabric, self._dialer = fabric, dialer

    async def run(self, peer: str) -> DiagnoseResponse:
        findings = [*self._gpus(), *self._rdma(), self._memlock()]
        return DiagnoseResponse(findings=findings + (await self._link(peer) if peer else []))

    def _gpus(self) -> Iterator[Finding]:
        try:
            driver = drivers.load()
        except Unsupported as error:
            fix = "Install the GPU driver. In a container, use the runtime that passes GPUs in."
            yield _bad("driver", str(error), "Only host memory can be moved.", fix)
            return
        yield _good("driver", "it is loaded")
        for problem in driver.problems():
            yield _bad("driver", *problem)
        for gpu in driver.gpus:
            yield _good("GPUs", f"{gpu.uuid}: {gpu.name} at {gpu.pci}")
        pairs = list(combinations(driver.gpus, 2))
        if apart := [(a, b) for a, b in pairs if not driver.can_reach(a.ordinal, b.ordinal)]:
            yield _bad(
                "peer access",
                "none between " + ", ".join(f"{a.ordinal} and {b.ordinal}" for a, b in apart),
                "Transfers between those GPUs bounce through host memory.",
                "Keep partners on GPUs that NVLink or a switch joins: see nvidia-smi topo -p2p r.",
            )
        else:
            yield _good("peer access", "between all GPUs" if pairs else "there is only one GPU")
        if obstacles := {driver.why_no_dma_buf(gpu.ordinal) for gpu in driver.gpus} - {""}:
            fix = "Use NVIDIA's open kernel modules and Linux 5.12 or later; for AMD see rocm.md."
            yield _bad("dma-buf", "; ".join(sorted(obstacles)), _STAGED, fix)
        else:
            peer_memory = "also" if Path("/sys/module/nvidia_peermem").exists() else "not"
            yield _good("dma-buf", f"the GPUs export it; nvidia-peermem is {peer_memory} loaded")

    def _rdma(self) -> Iterator[Finding]:
        try:
            verbs.load()
        except ImportError as error:
            fix = "Install the distribution's python3-pyverbs where the daemon's Python sees it."
            yield _bad("pyverbs", str(error), _BY_TCP, fix)
            return
        yield _good("pyverbs", "it is loaded")
        if self._fabric.absent:
            fix = "Check the settings, `rdma link`, and that the daemon can open /dev/infiniband."
            yield _bad("NICs", self._fabric.absent, _BY_TCP, fix)
        for nic in self._fabric.nics:
            yield from self._nic(nic)

    @staticmethod
    def _nic(nic: Nic) -> Iterator[Finding]:
        yield _good("NICs", f"{nic.name}: {'RoCE' if nic.ethernet else 'InfiniBand'}")
        try:
            yield _good("GIDs", f"{nic.name}: {nic.address()}")
        except OSError as error:
            fix = "Bring its link up. For RoCE, give it an IP address in the daemon's network."
            cost = "Its rails carry nothing." if nic.last_address else "It is no rail so far."
            yield _bad("GIDs", str(error.strerror), cost, fix)
        if not nic.lost and not takes_dma_bufs(nic):
            fix = "Load nvidia-peermem, or update the NIC's driver and rdma-core."
            yield _bad("dma-buf", f"{nic.name} cannot register one", _STAGED, fix)

    def _memlock(self) -> Finding:
        limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        status = Path("/proc/self/status").read_text()
        capabilities = int(status.partition("CapEff:")[2].split()[0], 16)
        if limit == resource.RLIM_INFINITY or capabilities & _CAP_IPC_LOCK:
            return _good("memlock", "unlimited")
        if limit >= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") or self._fabric.absent:
            return _good("memlock", f"{limit} bytes, which is no obstacle here")
        return _bad(
            "memlock",
            f"{limit} bytes",
            "RDMA stages host memory past that, and gives way to TCP if staging does not fit.",
            "Start the daemon with `ulimit -l unlimited`, LimitMEMLOCK=infinity or with-ipc-lock.",
        )

    async def _link(self, peer: str) -> list[Finding]:
        try:
            link, seconds = await self._dialer.probe(peer)
        except Error as error:
            fix = "Check the peer's --listen, our --peers, the firewall and both certificates."
            return [_bad("link", str(error), "No transfer to that node works.", fix, broken=True)]
        findings = [_good("link", f"{peer} answers in {1000 * seconds:.1f} ms")]
        if not isinstance(rails := link.endpoints.get("rdma"), Rails):
            fix = "Run doctor on both nodes, and follow its advice on pyverbs and NICs."
            return [
                *findings,
                _bad("rails", link.unavailable.get("rdma", str(link.lost)), _BY_TCP, fix),
            ]
        if not (tested := await rails.test()):
            fix = "Run doctor on both nodes, and follow its advice on GIDs."
            findings.append(_bad("rails", rails.why_none(()), _BY_TCP, fix))
        for rail in tested:
            fix = "Check that these ports reach each other (ib_write_bw), or set rdma_devices."
            cost = "Its windows go to other rails, or by TCP."
            failed = _bad("rails", f"{rail.name}: {rail.failure}", cost, fix)
            findings.append(_good("rails", rail.name) if rail.up else failed)
            findings[-1].port, findings[-1].peer_port = rail.memory.nic.name, rails.peer_port(rail)
        return findings
