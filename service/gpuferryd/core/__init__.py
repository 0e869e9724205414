"""Clients, memory, planning and transfers. It knows no driver, no gRPC and no protobuf."""
