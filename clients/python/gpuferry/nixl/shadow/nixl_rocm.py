"""The name under which vLLM looks for NIXL on ROCm."""

import importlib
import sys

for _inner in "", "._api", "._bindings", "._utils", ".logging":
    sys.modules[__name__ + _inner] = importlib.import_module("nixl" + _inner)
