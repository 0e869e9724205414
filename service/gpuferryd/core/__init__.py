"""Clients, regions, tokens, plans and scheduling. Knows no driver and no gRPC."""
