"""How often a process that polls offers its core to whoever it is waiting for."""

import os

#: Seconds. A client and two daemons may all be polling, so with fewer cores they take turns.
YIELD_EVERY = 0.00006 if len(os.sched_getaffinity(0)) > 3 else 0.0
