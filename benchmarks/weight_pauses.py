"""How long a trainer and a replica on one node pause for a version, beside checkpoint-engine.

The weights are Llama-3.1-8B's 291 tensors, and each side is a process. The bare copy is PyTorch's
`copy_` of each tensor into pinned or GPU memory. The exit status is 1 if a byte is wrong.
"""

import os
import socket
import statistics
import threading
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Annotated, Any

import torch
import typer
from llama_weights import checksum, new_model, randomize, synchronize

import gpuferry
from gpuferry.bench.process import Process
from gpuferry.weights import Publisher, Subscriber


def timed(work: Callable[[], object]) -> float:
    synchronize()
    began = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - began


class Replica:
    """Lives in a process of its own. Each update returns its seconds and the model's checksum."""

    def __init__(self, run_dir: str, device: str, shrink: int) -> None:
        self._ferry, self._model = gpuferry.connect(run_dir), new_model(device, shrink)

    def subscribe(self, token: str) -> None:
        self._subscriber = Subscriber(self._ferry, token, self._model)

    def unsubscribe(self) -> None:
        self._subscriber.close()

    def update(self) -> tuple[float, list[int]]:
        self._subscriber.wait(60)
        return timed(self._subscriber.apply), checksum(self._model)

    def update_by_checkpoint_engine(self, handle: str) -> tuple[float, list[int]]:
        import zmq
        from checkpoint_engine.worker import update_weights_from_ipc

        def load(weights: list[tuple[str, torch.Tensor]]) -> None:
            for name, tensor in weights:
                self._model[name].copy_(tensor)

        context = zmq.Context.instance()
        seconds = timed(lambda: update_weights_from_ipc(context, handle, 0, run=load))
        return seconds, checksum(self._model)


def show(title: str, seconds: list[float]) -> None:
    first, *rest = (1e3 * it for it in seconds)
    print(f"{title}: {statistics.median(rest):.1f} ms (the first time, {first:.1f})", flush=True)


def bare_copy(model: dict[str, Any], device: str, rounds: int) -> None:
    if device == "cpu" and torch.cuda.is_initialized():
        # Pinning a whole model takes long, and PCIe is as quick into the same memory each time.
        largest = max(it.numel() for it in model.values())
        room = torch.empty(largest, dtype=torch.bfloat16, pin_memory=True)
        pairs = [(room[: it.numel()].view_as(it), it) for it in model.values()]
    else:
        pairs = [(torch.empty_like(it), it) for it in model.values()]

    def copy() -> None:
        for into, tensor in pairs:
            into.copy_(tensor, non_blocking=True)

    show(f"bare copy to {device}", [timed(copy) for _ in range(rounds)])


def versions(model: dict[str, Any], title: str, rounds: int, step: Callable[[int], Any]) -> None:
    """`step` gives the trainer's pause, the replica's, and the replica's checksum."""
    results = []
    for version in range(rounds):
        randomize(model)
        *pauses, found = step(version)
        if found != checksum(model):
            raise SystemExit(f"{title}: a byte is wrong")
        results.append(pauses)
    for at, who in enumerate(("trainer", "replica")):
        show(f"{title}, the {who}'s pause", [it[at] for it in results])


def by_gpuferry(
    ferry: gpuferry.Client, model: dict[str, Any], replica: Process, device: str, rounds: int
) -> None:
    began = time.perf_counter()
    with Publisher(ferry, model, device=device) as publisher:
        replica.call("subscribe", publisher.token)
        print(f"gpuferry, snapshots on {device}: set up in {time.perf_counter() - began:.1f} s")

        def step(version: int) -> Any:
            return timed(lambda: publisher.publish(version)), *replica.call("update")

        versions(model, f"gpuferry, snapshots on {device}", rounds, step)
        replica.call("unsubscribe")


def by_checkpoint_engine(model: dict[str, Any], replica: Process, rounds: int) -> None:
    from checkpoint_engine import device_utils, p2p_store, ps

    # Its own way to find this machine's address aims a socket at a public one.
    device_utils.get_ip = p2p_store.get_ip = ps.get_ip = lambda: "127.0.0.1"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.update(RANK="0", WORLD_SIZE="1", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    server = ps.ParameterServer(master_addr="127.0.0.1", master_port=port)

    def step(version: int) -> Any:
        name, results, answered = f"version {version}", [], threading.Event()

        def ask_replica(sockets: list[tuple[str, str]]) -> None:
            results.extend(replica.call("update_by_checkpoint_engine", sockets[0][1]))
            answered.set()

        options = {"named_tensors": model, "use_shared_memory_pool": True}
        pause = timed(lambda: server.register_checkpoint(name, **options))
        server.gather_metas(name)
        server.update(name, ask_replica)
        answered.wait(60)
        server.unregister_checkpoint(name)
        return pause, *results

    versions(model, "checkpoint-engine", rounds, step)


def main(
    device: str = "cuda:0",
    shrink: Annotated[int, typer.Option(min=1, help="Use so many times fewer rows.")] = 1,
    rounds: Annotated[int, typer.Option(min=2)] = 6,
) -> None:
    with (
        gpuferry.embedded() as daemon,
        daemon.connect() as ferry,
        Process(Replica, daemon.run_dir, device, shrink) as replica,
    ):
        model = new_model(device, shrink)
        print(f"{sum(it.nbytes for it in model.values()) / 1e9:.2f} GB on {device}")
        for snapshots in dict.fromkeys((device, "cpu")):
            bare_copy(model, snapshots, rounds)
            by_gpuferry(ferry, model, replica, snapshots, rounds)
        if find_spec("checkpoint_engine"):
            by_checkpoint_engine(model, replica, min(rounds, 4))


if __name__ == "__main__":
    typer.run(main)
