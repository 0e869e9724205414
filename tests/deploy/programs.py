"""What these tests need beyond Python. With NO_SKIPS set, lacking one is a failure."""

import importlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

DEPLOY = Path(__file__).parents[2] / "deploy"


def lacking(reason):
    (pytest.fail if os.environ.get("NO_SKIPS") else pytest.skip)(reason)


def module(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        lacking(f"{name} is not installed: see tests/deploy/requirements.txt")


def attempt(program, *arguments, **options):
    if not shutil.which(program):
        lacking(f"{program} is not on PATH")
    command = [program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def output(program, *arguments, **options):
    done = attempt(program, *arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
