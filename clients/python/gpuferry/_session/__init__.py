"""The client's conversation with its daemon.

From the top down, a request passes through:

- `session`: attaches, makes calls and closes. `registration` uses it to make regions.
- `connection`: the lock around the protocol, and the waiting for answers.
- `protocol`: the tables of unanswered calls and transfers. It does no I/O.
- `carriers`: the local socket, or gRPC.
"""
