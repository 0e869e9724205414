"""Host-to-host bulk between two RDMA devices of this machine, beside `ib_write_bw`."""

import statistics
import subprocess
import time

import typer

import gpuferry
from gpuferry.bench.engine import Ferry
from gpuferry.bench.measure import Setup, measure
from gpuferry.bench.workloads import WORKLOADS

ROUNDS, MESSAGE = 3, 8 << 20


def ib_write_bw(sender: str, receiver: str, gid_index: int, nbytes: int) -> float:
    """Bytes a second."""
    count = max(5, nbytes // MESSAGE)
    # It polls, which at its usual priority would take half of a lone core from a software NIC.
    options = f"-F -x {gid_index} -s {MESSAGE} -n {count} --output=bandwidth -d"
    command = ["nice", "-n", "19", "ib_write_bw", *options.split()]
    with subprocess.Popen([*command, receiver], stdout=subprocess.DEVNULL):
        time.sleep(3)  # It does not say when it listens.
        mebibytes = subprocess.check_output([*command, sender, "127.0.0.1"])
    return float(mebibytes) * (1 << 20)


def main(sender: str, receiver: str, gid_index: int = 1, shrink: int = 1) -> None:
    workload, theirs, ours = WORKLOADS["bulk"].shrunk(shrink), [], []
    with (
        gpuferry.embedded(rdma_devices=sender, transports="rdma") as here,
        gpuferry.embedded(rdma_devices=receiver, transports="rdma") as there,
    ):
        for _ in range(ROUNDS):
            theirs.append(ib_write_bw(sender, receiver, gid_index, workload.nbytes))
            engine = Ferry(here.run_dir, there.run_dir)
            result = measure(engine, workload, Setup("cpu", "cpu"))
            ours.append(result.nbytes / result.median_seconds)
            print(
                f"ib_write_bw {theirs[-1] / 1e6:.1f} MB/s, gpuferry {ours[-1] / 1e6:.1f} MB/s "
                f"by {result.path}, {result.wrong_bytes} wrong bytes",
                flush=True,
            )
    print(f"medians: {statistics.median(ours) / statistics.median(theirs):.0%} of ib_write_bw")


if __name__ == "__main__":
    typer.run(main)
