"""The commands and the example, run as a user would run them."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from gpuferry.bench.tensors import Tensors, copy
from gpuferry.bench.workloads import WORKLOADS
from tests.hardware import STANDIN

EXAMPLES = Path(__file__).parent.parent / "examples"


def python(*arguments, status=0):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout if status == 0 else done.stderr


def test_demo():
    output = python("-m", "gpuferry", "demo")
    assert "every byte is right" in output
    assert ("memcpy" if STANDIN else "kernel") in output


def test_bench_runs_all_six_workloads():
    results = json.loads(python("-m", "gpuferry", "bench", "--shrink=256", "--json"))["results"]
    assert [result["workload"] for result in results] == list(WORKLOADS)
    assert all(result["wrong_bytes"] == 0 < result["median_seconds"] for result in results)
    assert results[0]["per_second"] > 0


def test_bench_prints_a_table_and_explains_mistakes():
    assert "right" in python("-m", "gpuferry", "bench", "fine", "--shrink=256")
    assert "'[kv]' is not one of small" in python("-m", "gpuferry", "bench", "[kv]", status=1)
    assert "device: 'tpu'" in python("-m", "gpuferry", "bench", "--source=tpu", status=1)


def test_the_workloads_have_their_stated_sizes():
    sizes = {name: workload.nbytes for name, workload in WORKLOADS.items()}
    assert (len(WORKLOADS["weights"].rows), round(sizes.pop("weights") / 1e9, 2)) == (291, 16.06)
    assert sizes == {"small": 4096, "bulk": 2**30, "kv": 2**30, "fine": 2**27, "tokens": 2**30}


def test_verification_finds_one_wrong_byte_and_a_misplaced_row():
    tensors, origins = Tensors(WORKLOADS["tokens"].shrunk(32), "cpu"), np.arange(512)
    tensors.fill()
    assert tensors.wrong_bytes(origins) == 0
    copy(tensors.all[63].address + 777, tensors.all[0].address, 1, None)
    assert tensors.wrong_bytes(origins) == 1
    origins[0] = 251
    assert tensors.wrong_bytes(origins) > 64 * 2000


def test_kv_handoff_gives_the_tokens_of_a_single_process():
    options = () if STANDIN else ("--device=cuda", "--random-weights")
    output = python(EXAMPLES / "kv_handoff.py", *options)
    assert "all 24 tokens equal" in output
    assert ("by memcpy" if STANDIN else "by kernel") in output
