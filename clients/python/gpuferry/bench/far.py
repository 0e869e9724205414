"""Put the receiving process on another machine, and talk to it through gpuferry itself.

The receiver shares one region. The sender puts a JSON request into its first row, with a
notification, and polls the second for the answer, since the receiver may be unable to dial back.
"""

import json
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any, Self

import numpy as np

from gpuferry.bench.engine import Engine, Ferry
from gpuferry.bench.measure import Setup, near_receiver
from gpuferry.bench.process import CALL_SECONDS, Worker
from gpuferry.bench.workloads import Workload
from gpuferry.blocking import Client, connect
from gpuferry.errors import Error, InvalidRequest, Unavailable

# The bytes in a row of the shared region, in an answer, and in the random tag that an answer
# repeats from its request.
_ROW, _ANSWER, _TAG = 2 << 20, 4096, 16
_METHODS = ("register", "clear", "wrong_bytes")


def serve(target: str | None, device: str, announce: Callable[[str], None]) -> None:
    """Be the receiver for one sender after another, until interrupted."""
    with connect(target) as ferry, ExitStack() as current:
        mailbox = ferry.allocate((2, _ROW))
        receiver: Any = None
        announce(mailbox.share(write=True))
        while True:
            size = int(mailbox.receive())
            tag, method, arguments = json.loads(mailbox.read(length=size))
            answer: dict[str, Any] = {"value": device}
            try:
                if method in _METHODS:
                    answer["value"] = receiver.call(method, *arguments)
                elif method in ("start", "stop"):
                    current.close()
                if method == "start":
                    workload, packed = Workload(**arguments[0]), arguments[1]
                    setup = Setup(device, device, packed)
                    receiver = near_receiver(Ferry(None, target), workload, setup)
                    current.enter_context(receiver)
            except Error as error:
                answer = {"error": str(error)}
            # The tag goes last, so that whoever sees it finds the answer whole.
            mailbox.write(json.dumps(answer).encode().ljust(_ANSWER), offset=_ROW + _TAG)
            mailbox.write(tag.encode(), offset=_ROW)


class FarReceiver(Worker):
    """Stands in for the receiving process, and forwards its calls to `serve` on another machine.

    `start` creates that process there, and leaving the `with` block ends it. The region that
    carries the calls belongs to the given client, and is closed with that.
    """

    def __init__(self, ferry: Client, token: str) -> None:
        self._ferry, self._theirs = ferry, ferry.open(token)
        if [part.shape for part in self._theirs.parts] != [(2, _ROW)]:
            raise InvalidRequest("--receiver: the token is not from `gpuferry bench --serve`")
        self._ours, self._tag = ferry.allocate((2, _ROW)), ""

    def start(self, _: Engine, workload: Workload, setup: Setup) -> Self:
        self.call("start", asdict(workload), setup.packed_host)
        return self

    def begin(self, method: str, *arguments: object) -> None:
        self._tag = secrets.token_hex(_TAG // 2)
        request = json.dumps([self._tag, method, arguments], default=np.ndarray.tolist).encode()
        self._ours.write(request)
        size = len(request)
        self._ferry.put(self._ours[0, :size], self._theirs[0, :size], notify=b"%d" % size).wait()

    def finish(self) -> Any:
        deadline = time.monotonic() + CALL_SECONDS
        while self._fetch(0, _TAG) != self._tag.encode():
            if time.monotonic() > deadline:
                raise Unavailable(f"the receiver has not answered in {CALL_SECONDS} s")
            time.sleep(0.02)
        answer = json.loads(self._fetch(_TAG, _TAG + _ANSWER))
        if "error" in answer:
            raise Unavailable(f"on the receiver: {answer['error']!r}")
        return answer["value"]

    def _fetch(self, begin: int, end: int) -> bytes:
        self._ferry.get(self._theirs[1, begin:end], self._ours[1, begin:end]).wait()
        return self._ours.read(offset=_ROW + begin, length=end - begin)

    def __exit__(self, *_: object) -> None:
        self.call("stop")
