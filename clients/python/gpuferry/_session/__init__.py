"""The client's conversation with its daemon.

From the top down, a request passes through:

- `session`: attaches, makes calls and closes. `registration`, `allocation` and `kept` use it to
  make regions, and `loop` adapts it to asyncio.
- `connection`: the lock around the protocol, and the waiting for answers.
- `protocol`: the tables of unanswered calls and transfers. It does no I/O.
- `carriers`: the local socket, or gRPC.

`reconnect` carries all of them over to a new daemon. `progress` and `serving` start the threads
that go on while the application makes no calls.
"""
