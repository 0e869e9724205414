"""Carry a client over from one daemon to its successor. A client without `reconnect` uses none.

- `record`: what the daemon holds for the client, as the requests that would make it again.
- `leases`: the same for the leases that it has made, and for those that it holds.
- `protocol`: holds requests back while the daemon is away, and sends them on afterwards.
- `frames`: turns a compact frame that was handed back into a request that can wait.
- `watcher`: the thread that notices the daemon's going, and brings the record back to the next.
"""
