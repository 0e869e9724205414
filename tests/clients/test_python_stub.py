"""The gRPC page's Python recipe, with the package and without it."""

import os
import subprocess
import sys
import tomllib

import pytest

from tests.clients.manual import ROOT, examples

# It has the generator and the oldest grpcio that we allow, and no gpuferry.
TOOLS = ROOT / ".venv-tools/bin"
needs_tools = pytest.mark.skipif(not TOOLS.exists(), reason="run `make test-clients`")
BARE = {"PATH": f"{TOOLS}:{os.defpath}"}


def output(python, folder, daemon, env=None):
    (folder / "program.py").write_text(examples("python"))
    command = python, folder / "program.py", daemon.run_dir
    return subprocess.check_output(command, env=env, text=True)


def generate(folder):
    (line,) = (it for it in examples("console").splitlines() if "protoc" in it)
    (folder / "protos").symlink_to(ROOT / "protos")
    subprocess.run(line.removeprefix("$ "), shell=True, cwd=folder, env=BARE, check=True)


def test_with_the_package(daemon, tmp_path):
    assert output(sys.executable, tmp_path, daemon) == "hello, ferry\n"


@needs_tools
def test_with_a_generated_stub_both_without_the_package_and_with_it(daemon, tmp_path):
    absent = subprocess.run([TOOLS / "python", "-c", "import gpuferry"], cwd=tmp_path, env=BARE)
    assert absent.returncode
    generate(tmp_path)
    assert output(TOOLS / "python", tmp_path, daemon, BARE) == "hello, ferry\n"
    assert output(sys.executable, tmp_path, daemon) == "hello, ferry\n"


def test_the_shipped_stub_takes_the_oldest_grpcio_that_we_allow():
    from gpuferry.v1.ferry_pb2_grpc import GRPC_GENERATED_VERSION

    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert f"grpcio>={GRPC_GENERATED_VERSION.removesuffix('.0')}" in needed
