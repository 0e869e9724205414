"""What the client and the daemon assume where a caller gives no number."""

#: The seconds that a transfer may take. The client counts them too, for one that it has to queue.
DEFAULT_TIMEOUT = 60.0
#: What `reconnect=True` waits: long enough for Kubernetes to replace a pod whose image it has.
RECONNECT_SECONDS = 60
