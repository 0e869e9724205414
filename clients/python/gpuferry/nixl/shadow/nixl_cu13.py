"""The name of NIXL's build for CUDA 13. Importing `nixl` puts the adapter in its place."""

import importlib

importlib.import_module("nixl")
