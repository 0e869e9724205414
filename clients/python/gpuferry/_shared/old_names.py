"""Keep imports of modules and names that have moved since a release working.

Each package lists them in its `old_names.toml`. No code of ours uses them, and the list is read
only when Python has failed to find a module or a name in the usual way.
"""

import sys
import tomllib
from functools import cache
from importlib import import_module, resources
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType


def keep_old_modules(package: str) -> None:
    """Call from a top-level package's `__init__`."""

    def submodule(name: str) -> ModuleType:
        if _entry(f"{package}.{name}") is None:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return import_module(f"{package}.{name}")

    sys.meta_path.append(_OldModules(package))
    vars(sys.modules[package])["__getattr__"] = submodule


def keep_old_names(module: str) -> None:
    """Call from a module that has kept its path, but not all of its names."""

    def successor(name: str) -> object:
        if name.startswith("_") or name not in (entry := _entry(module) or {}):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return resolve_name(entry[name])

    vars(sys.modules[module])["__getattr__"] = successor


class _OldModules(MetaPathFinder, Loader):
    """Makes an old module's name stand for its successor, for the life of the process."""

    def __init__(self, package: str) -> None:
        self._prefix = f"{package}."

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if not name.startswith(self._prefix) or (entry := _entry(name)) is None:
            return None
        # An old package stays empty, or its modules would be loaded again under their old names.
        return ModuleSpec(name, self, is_package="_now" not in entry)

    def exec_module(self, module: ModuleType) -> None:
        names = dict(_entry(module.__name__) or {})
        if now := names.pop("_now", None):
            successor = sys.modules[module.__name__] = import_module(now)
            for old, new in names.items():
                vars(successor).setdefault(old, resolve_name(new if ":" in new else f"{now}:{new}"))


def _entry(module: str) -> dict[str, str] | None:
    return _table(module.partition(".")[0]).get(module)


@cache
def _table(package: str) -> dict[str, dict[str, str]]:
    return tomllib.loads((resources.files(package) / "old_names.toml").read_text("utf-8"))
