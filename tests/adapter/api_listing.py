"""Print the names, values and signatures of whichever package `import nixl` gives."""

import importlib
import inspect
import json
import os
import re

import nixl

MODULES = [
    package + inner
    for package in ("nixl", "nixl_cu12")
    for inner in ("", "._api", "._bindings", "._utils", ".logging")
]
PROTOCOLS = "__init__", "__getitem__", "__setitem__"


def parameters(function):
    """Each one's name and default. For C++ they come from its docstring, where some have none."""
    if inspect.isfunction(function) or inspect.ismethod(function):
        listed = inspect.signature(function).parameters.values()
        if any(it.kind is it.VAR_POSITIONAL for it in listed):
            return "overloaded"
        return [[it.name, default(it.default)] for it in listed if it.name != "self"]
    if "Overloaded" in function.__doc__:
        return "overloaded"
    found = re.findall(r"(\w+): [^=:]*?(?:= ([^,)]*))?(?=, \w+:|\) ->)", function.__doc__)
    return [
        [None if re.match(r"arg\d", name) else name, default(eval(text)) if text else "needed"]
        for name, text in found
        if name != "self"
    ]


def default(value):
    if value is inspect.Parameter.empty:
        return "needed"
    return "nothing" if value in (None, [], (), {}) else repr(value)


def listing(path, value):
    if hasattr(value, "__members__") and inspect.isclass(value):
        for name, member in value.__members__.items():
            yield f"{path}.{name}", int(member.value)
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield path, "exception"
    elif inspect.isclass(value) and value is not int:
        for name in dir(value):
            member = getattr(value, name)
            if inspect.isroutine(member) and (name[0] != "_" or name in PROTOCOLS):
                if type(member).__name__ in (
                    "function",
                    "instancemethod",
                    "builtin_function_or_method",
                ):
                    yield (
                        f"{path}.{name}",
                        parameters(member) if member.__doc__ or inspect.isfunction(member) else [],
                    )
            elif name[0] != "_":
                yield f"{path}.{name}", "attribute"
    elif inspect.isroutine(value):
        yield path, parameters(value)
    elif hasattr(value, "value"):
        yield path, [value.name, int(value.value)]
    else:
        yield path, value if isinstance(value, int | str | dict) else type(value).__name__


def is_nixls_own(name, value):
    """As opposed to what its modules have imported, or left behind in a loop."""
    if name in ("nixlBind", "nixl_backend_handle", "logger"):
        return True
    if inspect.isclass(value) or inspect.isroutine(value):
        return "nixl" in (value.__module__ or "") and name != "detect_cuda_major"
    return name.isupper() and name != "TYPE_CHECKING"


found = {}
for module in MODULES:
    for name, value in vars(importlib.import_module(module)).items():
        if name[0] != "_" and is_nixls_own(name, value):
            found.update(listing(f"{module}.{name}", value))
for name, made in ("agent", nixl.nixl_agent("a")), ("config", nixl.nixl_agent_config()):
    found.update((f"{name}.{it}", "attribute") for it in dir(made) if it[0] != "_")
print("RESULT", json.dumps([nixl.nixl_agent.__module__, found]), flush=True)
os._exit(0)  # NIXL may crash while the interpreter ends.
