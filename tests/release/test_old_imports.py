"""Every module of the last release still imports, with every name that it defined."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import gpuferry

RELEASED = Path(__file__).with_name("released_imports.txt").read_text().splitlines()
NEED_ROCM = "gpuferry.gpu.hip", "gpuferry.gpu.hsa", "gpuferry.gpu.rocm"


@pytest.mark.parametrize("package", ["gpuferry", "gpuferryd"])
@pytest.mark.parametrize("step", [1, -1], ids=["forwards", "backwards"])
def test_in_a_new_process(package, step):
    lines = [line.split() for line in RELEASED[::step] if line.split()[0].split(".")[0] == package]
    if not importlib.util.find_spec("rocm"):
        lines = [line for line in lines if not line[0].startswith(NEED_ROCM)]
    assert len(lines) > 50
    program = [f"import {module}" for module, *_ in lines]
    program += [f"from {module} import {name}" for module, *names in lines for name in names]
    subprocess.run([sys.executable, "-c", "\n".join(program)], check=True)


def test_an_old_module_is_its_successor_and_not_a_second_copy():
    from gpuferry._shared.gpu import driver
    from gpuferry.gpu import driver as old

    assert old is driver
    assert gpuferry.forms.checked_form("int32", [3]).nbytes == 12


def test_what_never_existed_is_still_an_error():
    assert not hasattr(gpuferry, "nothing")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("gpuferry.nothing")
