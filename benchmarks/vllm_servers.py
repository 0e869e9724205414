"""Start `vllm serve` on loopback, and talk to it."""

import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

#: Keeps every socket on loopback, and opens vLLM's routes for sleep and weights.
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",
    "no_proxy": "127.0.0.1",
    "PYTHONUNBUFFERED": "1",
}
NEW_TOKENS = 16
_REQUEST_SECONDS = 60
_ports: set[int] = set()


def free_port() -> int:
    """It is below those that the kernel hands out, so nothing takes it while a server starts."""
    while True:
        port = 20000 + secrets.randbelow(10000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            if port not in _ports:
                _ports.add(port)
                return port


def metric(url: str, name: str) -> float:
    """The sum of a metric's samples."""
    with urllib.request.urlopen(url, timeout=_REQUEST_SECONDS) as response:
        families = text_string_to_metric_families(response.read().decode())
        return sum(it.value for family in families for it in family.samples if it.name == name)


class Answer(NamedTuple):
    tokens: list[int]
    #: What a decode server needs in order to fetch the prompt's cache.
    transfer: Any


class Server:
    """It owns a group of processes, until `kill`."""

    def __init__(self, name: str, model: str, flags: list[str], logs: Path) -> None:
        self.name, self.log, port = name, logs / f"{name}.log", free_port()
        self.url, self.started = f"http://127.0.0.1:{port}", time.monotonic()
        command = [sys.executable, "-m", "gpuferry", "run", "--nixl", "--"]
        command += [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
        command += ["--host", "127.0.0.1", "--port", str(port), *flags]
        environment = {**os.environ, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        with self.log.open("w") as log:
            print(*command, file=log, flush=True)
            self._process = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, start_new_session=True
            )

    def wait(self, seconds: float) -> None:
        """Until it serves, for that long after its start."""
        while self._process.poll() is None:
            with suppress(OSError), urllib.request.urlopen(f"{self.url}/health", timeout=5):
                return
            if time.monotonic() > self.started + seconds:
                raise TimeoutError(f"{self.name} does not serve; see {self.log}")
            time.sleep(0.1)
        # vLLM always reports these two, and they do no harm.
        errors = [it for it in self.lines("Error: ") if not re.search("torchcodec|ulimit", it)]
        raise RuntimeError(f"{self.name} has ended: {errors[:3]}; see {self.log}")

    def lines(self, word: str) -> list[str]:
        """Those of its log that have a word, without vLLM's prefix."""
        lines = self.log.read_text(errors="replace").splitlines()
        return [line.split("] ", 1)[-1][:300] for line in lines if word in line]

    def post(self, path: str, **body: Any) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        try:
            with urllib.request.urlopen(request, timeout=_REQUEST_SECONDS) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise RuntimeError(f"{self.name}{path}: {error.read()[:500]!r}") from None

    def complete(self, prompt: list[int], count: int = NEW_TOKENS, transfer: Any = None) -> Answer:
        greedy = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        answer = self.post(
            "/v1/completions",
            prompt=prompt,
            max_tokens=count,
            kv_transfer_params=transfer,
            **greedy,
        )
        return Answer(answer["choices"][0]["token_ids"], answer.get("kv_transfer_params"))

    def kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
