"""Generated protobuf messages. `make generate` rewrites them from `protos/`."""
