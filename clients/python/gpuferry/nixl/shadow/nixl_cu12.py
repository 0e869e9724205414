"""The name of NIXL's build for CUDA 12. Importing `nixl` puts the adapter in its place."""

import importlib

importlib.import_module("nixl")
