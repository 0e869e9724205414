"""Stand in for NIXL, so that importing `nixl` or a module inside it gives the adapter."""

import sys

import gpuferry.nixl

for _inner in "_api", "_bindings":
    sys.modules[f"{__name__}.{_inner}"] = gpuferry.nixl
    setattr(gpuferry.nixl, _inner, gpuferry.nixl)
sys.modules[__name__] = gpuferry.nixl
