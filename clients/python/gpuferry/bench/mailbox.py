"""Call a process on another machine through gpuferry itself.

The server shares one region. The caller puts a JSON request into its first row, with a
notification, and polls the second for the answer, since the server may be unable to dial back.
"""

import json
import secrets
import time
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gpuferry.bench.process import CALL_SECONDS, Worker
from gpuferry.blocking import Client
from gpuferry.errors import Error, InvalidRequest, Unavailable

# The bytes in the random tag that an answer repeats from its request.
_TAG = 16


class Mailbox(NamedTuple):
    """The sizes that both ends agree on. Each command has a `row` of its own."""

    row: int
    answer: int
    #: What a caller is told if its token is for something else.
    wrong_token: str


def answer_calls(
    ferry: Client,
    sizes: Mailbox,
    handle: Callable[[str, list[Any]], object],
    announce: Callable[[str], None],
) -> NoReturn:
    """Announce a token, and then `handle` each method and its arguments, until interrupted."""
    region = ferry.allocate((2, sizes.row))
    announce(region.share(write=True))
    while True:
        size = int(region.receive())
        tag, method, arguments = json.loads(region.read(length=size))
        try:
            answer = json.dumps({"value": handle(method, arguments)})
        except Error as error:
            answer = json.dumps({"error": str(error)})
        if len(answer) > sizes.answer:
            answer = json.dumps({"error": f"its answer is too long: {answer[:500]}"})
        # The tag goes last, so that whoever sees it finds the answer whole.
        region.write(answer.encode().ljust(sizes.answer), offset=sizes.row + _TAG)
        region.write(tag.encode(), offset=sizes.row)


class Caller(Worker):
    """Forwards calls to `answer_calls` on another machine. Its last call is "stop".

    The region that carries the calls belongs to the given client, and is closed with that.
    """

    def __init__(self, ferry: Client, token: str, sizes: Mailbox) -> None:
        self._ferry, self._theirs, self._sizes = ferry, ferry.open(token), sizes
        if [part.shape for part in self._theirs.parts] != [(2, sizes.row)]:
            raise InvalidRequest(sizes.wrong_token)
        self._ours, self._tag = ferry.allocate((2, sizes.row)), ""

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
        answer = json.loads(self._fetch(_TAG, _TAG + self._sizes.answer))
        if "error" in answer:
            raise Unavailable(f"on the receiver: {answer['error']!r}")
        return answer["value"]

    def _fetch(self, begin: int, end: int) -> bytes:
        self._ferry.get(self._theirs[1, begin:end], self._ours[1, begin:end]).wait()
        return self._ours.read(offset=self._sizes.row + begin, length=end - begin)

    def __exit__(self, *_: object) -> None:
        self.call("stop")
