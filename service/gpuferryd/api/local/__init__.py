"""The local socket: the same calls as gRPC, with descriptors and a far shorter round trip."""

from gpuferry._shared.old_names import keep_old_names

keep_old_names(__name__)
