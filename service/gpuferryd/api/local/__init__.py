"""The local socket: the same calls as gRPC, with descriptors and a far shorter round trip."""
