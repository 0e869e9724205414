"""How often a process that polls offers its core to whoever it is waiting for."""

import os

#: Seconds between calls of `sched_yield`. A client and two daemons may all be polling at once, so
#: with three cores or fewer each yields on every turn of its loop.
YIELD_EVERY = 0.00006 if len(os.sched_getaffinity(0)) > 3 else 0.0
