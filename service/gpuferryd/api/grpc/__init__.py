"""The gRPC carrier."""
