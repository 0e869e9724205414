"""Regenerate the protobuf stubs and the kernel's PTX, or with --check prove them current."""

import ctypes
import importlib.metadata
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
KERNEL = ROOT / "clients/python/gpuferry/_shared/gpu/scatter.cu"


def stubs() -> dict[Path, bytes]:
    protos = sorted(str(path) for path in (ROOT / "protos").rglob("*.proto"))
    with tempfile.TemporaryDirectory() as out:
        outputs = [f"--python_out={out}", f"--mypy_out=quiet:{out}", f"--grpc_python_out={out}"]
        subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}/protos", *outputs, *protos],
            env={**os.environ, "PATH": str(Path(sys.executable).parent)},
            check=True,
        )
        # The package hides any `gpuferry.v1` that a user generates, so it must bring their stub.
        shipped = *Path(out).rglob("*_pb2.py*"), Path(out, "gpuferry/v1/ferry_pb2_grpc.py")
        return {ROOT / "clients/python" / it.relative_to(out): it.read_bytes() for it in shipped}


def ptx() -> bytes:
    package = importlib.metadata.distribution("nvidia-cuda-nvrtc-cu12")
    folder = Path(str(package.locate_file("nvidia/cuda_nvrtc/lib")))
    ctypes.CDLL(str(folder / "libnvrtc-builtins.so.12.0"))
    nvrtc = ctypes.CDLL(str(folder / "libnvrtc.so.12"))
    program = ctypes.c_void_p()
    source = KERNEL.read_bytes()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, KERNEL.name.encode(), 0, None, None)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value

    if nvrtc.nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(b"-arch=compute_70")):
        sys.exit(fetch("ProgramLog").decode())
    return fetch("PTX")


def main() -> None:
    wanted = {**stubs(), KERNEL.with_suffix(".ptx"): ptx()}
    stale = [path for path in wanted if not path.exists() or path.read_bytes() != wanted[path]]
    if stale and "--check" in sys.argv:
        sys.exit("out of date, run `make generate`: " + ", ".join(path.name for path in stale))
    for path in stale:
        path.write_bytes(wanted[path])


if __name__ == "__main__":
    main()
