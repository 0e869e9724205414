"""What both the client and the daemon assume of a request that leaves something out."""

#: The seconds that a transfer may take. The client counts them too, for one that it has to queue.
DEFAULT_TIMEOUT = 60.0
