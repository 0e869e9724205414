"""Check and time vLLM's servers over gpuferry on one GPU, against a plain server's tokens.

    python benchmarks/vllm_check.py HuggingFaceTB/SmolLM2-135M-Instruct -- --dtype float32

Flags after -- go to every `vllm serve`. Seven servers start at once, and three more later. Each
step runs even if an earlier one has failed.
"""

import argparse
import functools
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from vllm_servers import ENVIRONMENT, Server, free_port, metric

import gpuferry

STEPS = "handoff", "update", "restart", "exportable", "sleep", "load"
KEEP = ["--load-format", "gpuferry", "--model-loader-extra-config", '{"keep": true}']


def prompt_of(length: int, seed: int = 0) -> list[int]:
    return random.Random(f"{length} {seed}").choices(range(3, 1000), k=length)


def connector(role: str, **more: str) -> list[str]:
    config = {"kv_connector": "NixlConnector", "kv_role": role, "kv_load_failure_policy": "fail"}
    return ["--kv-transfer-config", json.dumps(config | more)]


def require(is_right: bool, otherwise: str) -> None:
    if not is_right:
        raise AssertionError(otherwise)


class Check:
    """Owns the daemon and the servers, until `close`. Each of `STEPS` is a method."""

    def __init__(self, options: argparse.Namespace, run_dir: str) -> None:
        self.options, self.began = options, time.monotonic()
        self.servers: dict[str, Server] = {}
        self._expected: dict[tuple[int, ...], list[int]] = {}
        self._settings = {"run_dir": run_dir, "listen": f"127.0.0.1:{free_port()}"}
        self._running = ExitStack()
        self._start_daemon()

    def say(self, *words: object) -> None:
        print(f"[{time.monotonic() - self.began:5.1f} s]", *words, flush=True)

    def _start_daemon(self) -> None:
        self.daemon = self._running.enter_context(gpuferry.embedded(**self._settings))

    def _stop_daemon(self) -> None:
        with (self.options.logs / "daemon.log").open("a") as log:
            log.write(self.daemon.log())
        self._running.close()

    def close(self) -> None:
        for server in self.servers.values():
            server.kill()
        self._stop_daemon()

    def start(self, name: str, *flags: str, is_large: bool = False) -> Server:
        options = self.options
        shared = f"""--enforce-eager --no-enable-prefix-caching --max-num-seqs 16
            --max-model-len {max(options.lengths) + 32} --disable-uvicorn-access-log""".split()
        if name == "exportable":  # Such a cache takes what is left of its share of the GPU.
            shared += ["--gpu-memory-utilization", str(options.exportable_share)]
        else:
            shared += ["--gpu-memory-utilization", "0.15", "--kv-cache-memory-bytes", "512M"]
        model, given = options.model, options.flags
        if is_large and options.large_model:
            model, given = options.large_model, [*given, "--dtype", "auto"]
        self.servers[name] = Server(name, model, [*shared, *given, *flags], options.logs)
        return self.servers[name]

    def start_all(self) -> None:
        steps = set(self.options.steps)
        ours = connector("kv_both", kv_connector_module_path="gpuferry.integrations.vllm.connector")
        updates = ["--weight-transfer-config", '{"backend": "gpuferry"}']
        for name, is_needed, flags in (
            ("plain", steps - {"load"}, []),
            ("prefill", steps - {"load", "update"}, connector("kv_producer")),
            ("decode", steps - {"load", "update"}, connector("kv_consumer")),
            ("sleep", "sleep" in steps, ["--enable-sleep-mode", *connector("kv_both")]),
            ("exportable", "exportable" in steps, ["--enable-sleep-mode", *ours]),
            ("updated", "update" in steps, ["--load-format", "gpuferry", *updates]),
            ("keeper", "load" in steps, KEEP),
        ):
            if is_needed:
                self.start(name, *flags, is_large=name == "keeper")

    def ready(self, name: str) -> Server:
        self.servers[name].wait(self.options.start_seconds)
        return self.servers[name]

    def warm(self, name: str) -> None:
        """Kernels are compiled at their first use."""
        server = self.ready(name)
        self.say(name, "serves")
        for length in self.options.lengths:
            server.complete(prompt_of(length), 2)

    def expected(self, prompt: list[int]) -> list[int]:
        if (key := tuple(prompt)) not in self._expected:
            self._expected[key] = self.ready("plain").complete(prompt).tokens
        return self._expected[key]

    def hand_off(self, source: str, destination: str, prompt: list[int]) -> dict[str, float]:
        """Do as a proxy would, check the tokens, and return what decode has measured."""
        prefill, decode = self.ready(source), self.ready(destination)
        names = "xfer_time_seconds_count", "xfer_time_seconds_sum", "bytes_transferred_sum"

        def counters() -> list[float]:
            return [metric(f"{decode.url}/metrics", f"vllm:nixl_{name}") for name in names]

        before = counters()
        transfer = prefill.complete(prompt, 1, {"do_remote_decode": True}).transfer
        tokens = decode.complete(prompt, transfer=transfer).tokens
        require(tokens == self.expected(prompt), f"{tokens} are not {self.expected(prompt)}")
        count, seconds, size = (new - old for new, old in zip(counters(), before, strict=True))
        require(count > 0, f"{destination} has fetched no cache")
        return {"ms": 1e3 * seconds / count, "MB": size / count / 1e6}

    def measure(self, source: str, destination: str, repeats: int) -> set[str]:
        """Returns the paths that the bytes have taken."""
        paths = set()
        for length in self.options.lengths:
            prompts = (prompt_of(length, seed) for seed in range(repeats))
            runs = [self.hand_off(source, destination, prompt) for prompt in prompts]
            times = [run["ms"] for run in runs]
            with self.daemon.connect() as ferry:
                last = next(it for it in ferry.transfers().transfers if it.nbytes > 1024)
            paths.add(last.path)
            self.say(
                f"{source} to {destination}, {length} tokens, {runs[0]['MB']:.2f} MB, {last.path}:",
                f"median {statistics.median(times):.3f} ms, least {min(times):.3f}, of {repeats}",
            )
        return paths

    def handoff(self) -> None:
        self.measure("prefill", "decode", self.options.repeats)
        distinct = len(set(map(tuple, self._expected.values())))
        self.say(f"{len(self._expected)} prompts have {distinct} different answers")

    def restart(self) -> None:
        self.hand_off("prefill", "decode", prompt_of(self.options.lengths[0]))
        for ending in signal.SIGTERM, signal.SIGKILL:
            os.kill(self.daemon.pid, ending)
            self._stop_daemon()
            self._start_daemon()
            self.say("a new daemon after", ending.name)
            self.measure("prefill", "decode", 2)

    def _around_sleep(self, name: str) -> set[str]:
        server = self.ready(name)
        paths = self.measure(name, "decode", 3) | self.measure("prefill", name, 3)
        server.post("/sleep?level=1")
        server.post("/wake_up")
        self.say(name, "has slept:", *server.lines("Sleep mode freed"))
        return paths | self.measure(name, "decode", 3) | self.measure("prefill", name, 3)

    def sleep(self) -> None:
        """With vLLM's own connector, whose cache the daemon may be unable to map."""
        self._around_sleep("sleep")

    def exportable(self) -> None:
        paths = self._around_sleep("exportable")
        self.say(*self.servers["exportable"].lines("Extended KV cache"))
        require(not any("owner" in it for it in paths), "the daemon has not mapped every cache")

    @functools.cached_property
    def trained(self) -> Any:
        import torch
        from transformers import AutoModelForCausalLM

        import gpuferry.integrations.vllm.trainer  # noqa: F401

        model = AutoModelForCausalLM.from_pretrained(self.options.model)
        return model.to("cuda" if torch.cuda.is_available() else "cpu")

    def update(self) -> None:
        """Send other weights, and then the checkpoint's again."""
        from vllm.distributed.weight_transfer.base import ModuleSource
        from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
        from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

        from gpuferry.integrations.vllm.trainer import TrainerInitInfo

        server, prompt = self.ready("updated"), prompt_of(self.options.lengths[0])
        require(server.complete(prompt).tokens == self.expected(prompt), "wrong after loading")
        client, source = HTTPVLLMWeightSyncClient(server.url, 60), ModuleSource(self.trained)
        trainer = WeightTransferTrainerFactory.trainer_init(
            TrainerInitInfo(rank=0), client=client, source=source
        )
        size = sum(it.nbytes for it in self.trained.parameters())
        for is_original in False, True:
            for parameter in self.trained.parameters():
                parameter.data.copy_(parameter.data.flip(0))
            began = time.perf_counter()
            trainer.send_weights()
            self.say(f"sent {size / 1e6:.0f} MB in {time.perf_counter() - began:.3f} s")
            is_same = server.complete(prompt).tokens == self.expected(prompt)
            require(is_same == is_original, f"wrong after version {trainer.version}")
        trainer.shutdown()

    def load(self) -> None:
        """Kill the server that has kept the weights, and time three starts side by side."""
        prompt = prompt_of(self.options.lengths[0])
        answers = {}
        try:
            answers["keeper"] = self.ready("keeper").complete(prompt).tokens
            self.say("keeper:", *self.servers["keeper"].lines("Model loading took"))
        except (RuntimeError, OSError) as error:
            self.say(error)
        for server in self.servers.values():
            server.kill()

        def first_token(name: str, flags: list[str]) -> None:
            server = self.start(name, *flags, is_large=True)
            self.ready(name).complete(prompt, 1)
            self.say(
                f"{name}: {time.monotonic() - server.started:.1f} s from start to first token;",
                *server.lines("Loading weights took") + server.lines("Model loading took"),
            )
            answers[name] = server.complete(prompt).tokens

        kinds = {"default": [], "gpuferry": KEEP[:2], "kept": KEEP}
        with ThreadPoolExecutor(len(kinds)) as pool:
            list(pool.map(first_token, kinds, kinds.values()))
        require(bool(self.servers["kept"].lines("Took the kept weights")), "nothing was kept")
        require(all(it == answers["default"] for it in answers.values()), f"tokens: {answers}")

    def attempt(self, actions: dict[str, Callable[[], object]], seconds: float) -> dict[str, bool]:
        """Run them side by side. One that is late is left running, and counts as failed."""
        passed = dict.fromkeys(actions, False)

        def run(name: str) -> None:
            try:
                actions[name]()
                passed[name] = True
            except Exception:
                self.say(f"{name} has failed:", traceback.format_exc(limit=-4))

        threads = [threading.Thread(target=run, args=[name], daemon=True) for name in actions]
        for thread in threads:
            thread.start()
        deadline = time.monotonic() + seconds
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        return dict(passed)

    def run(self) -> bool:
        options, passed = self.options, dict[str, bool]()
        self.start_all()
        warming: dict[str, Callable[[], object]]
        warming = {name: functools.partial(self.warm, name) for name in self.servers}
        if "update" in options.steps:
            warming["trainer"] = lambda: self.trained
        self.attempt(warming, options.start_seconds)
        for step in (it for it in STEPS if it in options.steps):
            self.say(f"== {step}")
            seconds = options.start_seconds if step == "load" else options.step_seconds
            passed |= self.attempt({step: getattr(self, step)}, seconds)
        self.say(*(f"{step}: {'passed' if it else 'FAILED'}," for step, it in passed.items()))
        return all(passed.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a name or a folder")
    parser.add_argument("--large-model", help="for the step load, in its own dtype")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--lengths", nargs="+", type=int, default=[7, 2000], help="of prompts")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--exportable-share", type=float, default=0.4, help="of the GPU's memory")
    parser.add_argument("--start-seconds", type=float, default=300)
    parser.add_argument("--step-seconds", type=float, default=120)
    parser.add_argument("--logs", type=Path, default=Path("build/vllm-logs"))
    arguments = sys.argv[1:]
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_args(arguments[:end], argparse.Namespace(flags=arguments[end + 1 :]))
    options.logs.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with tempfile.TemporaryDirectory() as run_dir:
        os.environ.update(ENVIRONMENT, GPUFERRY_RUN_DIR=run_dir)
        check = Check(options, run_dir)
        try:
            sys.exit(not check.run())
        finally:
            check.close()


if __name__ == "__main__":
    main()
