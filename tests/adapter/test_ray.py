"""Runs the cases that need a Ray cluster, each file in a pytest of its own.

Ray's driver takes over signal handlers and the import path, which the other tests must not inherit.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.adapter.driven import BUILD, needs
from tests.support.hardware import real_gpu_only

pytestmark = pytest.mark.timeout(600)
HERE = Path(__file__).parent
on_each_device = pytest.mark.parametrize(
    "selection", ["not cuda", pytest.param("cuda", marks=real_gpu_only)], ids=["host", "gpu"]
)


def run_cases(file, selection, prefix=()):
    needs("ray", "test-ray")
    command = [*prefix, sys.executable, "-m", "pytest", "-v", "-p", "tests.adapter.ray_cluster"]
    env = {
        **os.environ,
        "PYTHONPATH": f"{BUILD / 'ray'}:{os.environ['PYTHONPATH']}",
        # Compiling Ray's modules would take most of each actor's start.
        "PYTHONDONTWRITEBYTECODE": "",
    }
    assert subprocess.run([*command, HERE / file, "-k", selection], env=env).returncode == 0


@on_each_device
def test_gpuferrys_transport(selection):
    run_cases("ray_transport_cases.py", selection)


@on_each_device
def test_rays_own_nixl_transport_over_the_adapter(selection):
    run_cases(
        "ray_nixl_cases.py", selection, [sys.executable, "-m", "gpuferry", "run", "--nixl", "--"]
    )


def test_a_ray_that_is_too_old_is_named(tmp_path):
    (tmp_path / "ray.py").write_text("__version__ = '2.9.0'")
    (tmp_path / "torch.py").touch()
    command = [sys.executable, "-c", "import gpuferry.integrations.ray"]
    failed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "written for Ray 2.61, and does not fit 2.9.0" in failed.stderr.splitlines()[-1]
