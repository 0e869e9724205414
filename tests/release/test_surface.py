"""What is released stays. `make record-surface` adds new names to the record."""

import inspect
from pathlib import Path

import typer

import gpuferry
from gpuferry import nixl, weights
from gpuferry.cli.main import app
from gpuferry.transfers import Options
from gpuferryd.config.settings import Settings, TenantSettings

RECORD = Path(__file__).with_name("public_surface.txt")
# The rest of these classes' attributes are for the package's own use.
OWN_USE = {"end", "on_end", "forget", "unwrap", "encode", "decode", "only_part", "strided_form"}


def parameters(path, function):
    """A line for each, so that adding an optional one breaks nothing."""
    listed = [it for it in inspect.signature(function).parameters.values() if it.name != "self"]
    needed = [it.name for it in listed if it.default is it.empty and it.kind < it.VAR_POSITIONAL]
    yield f"{'async ' * inspect.iscoroutinefunction(function)}{path}({', '.join(needed)})"
    for position, it in enumerate(listed):
        if it.default is not it.empty:
            where = "keyword" if it.kind is it.KEYWORD_ONLY else position
            yield f"{path}: {where} {it.name}={it.default!r}"


def members(path, value):
    if inspect.isfunction(value):
        yield from parameters(path, value)
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield path
    elif inspect.isclass(value):
        yield path
        fields = getattr(value, "_fields", None) or getattr(value, "__dataclass_fields__", ())
        yield from (f"{path}: field {position} {name}" for position, name in enumerate(fields))
        for name, method in inspect.getmembers(value, inspect.isfunction):
            if not name.startswith("_") and name not in OWN_USE:
                yield from parameters(f"{path}.{name}", method)


def surface():
    in_both = "connect", "Client", "Lease", "Region", "RemoteRegion", "Transfer"
    for module, names in (
        (gpuferry, gpuferry.__all__),
        (gpuferry.aio, in_both),
        (weights, ("Publisher", "Shard", "Subscriber")),
        (weights.aio, weights.aio.__all__),
        (nixl, [name for name in nixl.__all__ if not name.endswith("handle")]),
    ):
        for name in names:
            yield from members(f"{module.__name__}.{name}", getattr(module, name))
    yield from parameters("gpuferry.nixl.nixl_agent", nixl.nixl_agent.__init__)
    for kind in weights.Publisher, weights.Subscriber:
        yield from parameters(f"gpuferry.weights.{kind.__name__}", kind.__init__)
    yield from (f"put and get: {name}" for name in Options.__annotations__)
    yield from (f"setting {name}" for name in Settings.model_fields)
    yield from (f"setting tenants.NAME.{name}" for name in TenantSettings.model_fields)
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"gpuferry {name} {it.opts[0]}" for it in command.params)


def test_every_released_name_and_signature_is_still_there_and_every_new_one_recorded():
    recorded, now = set(RECORD.read_text().splitlines()), set(surface())
    assert not recorded - now
    assert not now - recorded


if __name__ == "__main__":
    lines = {*RECORD.read_text().splitlines(), *surface()}
    RECORD.write_text("".join(f"{line}\n" for line in sorted(lines)))
