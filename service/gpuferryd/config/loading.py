"""Read the settings from flags, variables and a file, and say plainly what is wrong with them."""

import difflib
import json
import os
import re
import sys
import tomllib
from argparse import ArgumentParser
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError, model_validator
from pydantic_settings import CliSettingsSource, SettingsError

import gpuferry
from gpuferry._shared.text import printable
from gpuferryd.config.settings import Settings, TenantSettings

_NAMES = Settings.model_fields.keys()
_FLAGS = [f"--{name.replace('_', '-')}" for name in (*_NAMES, "help", "version")]
_PREFIX = "GPUFERRY_"
_VARIABLES = [_PREFIX + name.upper() for name in (*_NAMES, "gpu_driver", "rocm_dma_buf")]
# What Kubernetes defines for a service whose name begins with ours.
_SERVICE_LINK = re.compile(r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_\w+)?)$")
# An empty variable is unset, but for these it also overrides the file. That is how an operator
# closes a port that the file opens, and taking it as unset would leave the port open.
_EMPTY_IS_A_VALUE = "listen", "advertise", "api_listen", "metrics", "peers", "rdma_devices"


class _Given(Settings):
    """Flags and variables alone, which may be incomplete until the file is added."""

    __doc__ = Settings.__doc__

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        return self


def load(arguments: Sequence[str]) -> Settings:
    """Raises ValueError with a message for the operator."""
    for flag in (argument.partition("=")[0] for argument in arguments):
        if flag.startswith("--"):
            _check_name(flag.replace("--no-", "--"), _FLAGS)
    try:
        flags: CliSettingsSource[ArgumentParser] = CliSettingsSource(_Given)
        flags.root_parser.add_argument(
            "--version", action="version", version=f"gpuferryd {gpuferry.__version__}"
        )
        flags(args=list(arguments))
        _check_variables()
        given = _Given(_cli_settings_source=flags)  # type: ignore[call-arg]
        return Settings(
            **{**_read(given.config), **_emptied(), **given.model_dump(exclude_unset=True)}
        )
    except SettingsError as error:
        raise ValueError(str(error)) from None
    except ValidationError as error:
        raise ValueError("\n".join(map(_explain, error.errors()))) from None


def _check_variables() -> None:
    """Refuse one that looks like a misspelt setting, and warn of any other that is unknown."""
    unknown = sorted(
        name
        for name in map(str.upper, os.environ)
        if name.startswith(_PREFIX) and name not in _VARIABLES
    )
    for name in unknown:
        if not _SERVICE_LINK.search(name) and _is_like_a_setting(name):
            _check_name(name, _VARIABLES)
    if unknown:
        # The log cannot be set up until the settings have been read.
        names = printable(", ".join(unknown))
        print(f"gpuferryd: warning: ignored, as no setting: {names}", file=sys.stderr)


def _is_like_a_setting(variable: str) -> bool:
    # The prefix is left out, since it makes any two names look alike.
    name, *known = (it.removeprefix(_PREFIX) for it in (variable, *_VARIABLES))
    extends_one = name.startswith(tuple(known))
    return extends_one or bool(difflib.get_close_matches(name, known, cutoff=0.7))


def _emptied() -> dict[str, str]:
    empty = {name.upper() for name, value in os.environ.items() if not value}
    return {name: "" for name in _EMPTY_IS_A_VALUE if _PREFIX + name.upper() in empty}


def _nearest(wrong: str, names: Collection[str]) -> str:
    lowered = {name.lower(): name for name in names}
    return lowered[difflib.get_close_matches(wrong.lower(), lowered, n=1, cutoff=0)[0]]


def _check_name(name: str, known: Collection[str], where: str = "") -> None:
    if name not in known:
        raise ValueError(
            f"{where}{name!r} is not a setting; the nearest is {_nearest(name, known)}"
        )


def _read(path: Path | None) -> dict[str, Any]:
    try:
        data = path.read_bytes() if path else b""
        # Any byte-order mark will do. Stray bytes are harmless in a comment, and refused below.
        table = tomllib.loads(data.decode(json.detect_encoding(data), "surrogateescape"))
    except (OSError, ValueError) as error:
        raise ValueError(f"{path}: cannot be read as TOML: {error}") from None
    for key, value in table.items():
        _check_name(key, _NAMES, f"{path}: ")
        if re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False, default=str)):
            raise ValueError(f"{path}: the value of {key} is not UTF-8; save the file as that")
    return table


def _explain(problem: Any) -> str:
    message: str = problem["msg"].removeprefix("Value error, ")
    name, given = ".".join(map(str, problem["loc"])), problem["input"]
    if problem["type"] == "extra_forbidden":
        nearest = _nearest(problem["loc"][-1], TenantSettings.model_fields)
        return f"{name!r} is not a setting; the nearest is {nearest}"
    if problem["type"] == "literal_error":
        choices = re.findall(r"'(\w+)'", problem["ctx"]["expected"])
        return f"{name}: {message}, got {given!r}; the nearest is {_nearest(str(given), choices)}"
    return f"{name}: {message}, got {given!r}" if name else message
