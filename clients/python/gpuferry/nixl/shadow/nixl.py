"""Stand in for NIXL, so that importing `nixl` or a module inside it gives the adapter."""

import sys

import gpuferry.nixl

for _package in "nixl", "nixl_cu12", "nixl_cu13":
    sys.modules[_package] = gpuferry.nixl
    for _inner in "_api", "_bindings", "_utils", "logging":
        sys.modules[f"{_package}.{_inner}"] = getattr(gpuferry.nixl, _inner)
