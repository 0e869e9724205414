"""The commands and the example, run as a user would run them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpuferry.bench.tensors import Tensors, copy
from gpuferry.bench.workloads import WORKLOADS
from tests.support.hardware import STANDIN

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = () if STANDIN else ("--device=cuda", "--random-weights")


def python(*arguments, status=0):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout if status == 0 else done.stderr


def test_demo():
    output = python("-m", "gpuferry", "demo")
    assert "every byte is right" in output
    assert ("memcpy" if STANDIN else "kernel") in output


@pytest.mark.slow
def test_bench_runs_all_six_workloads():
    results = json.loads(python("-m", "gpuferry", "bench", "--shrink=256", "--json"))["results"]
    assert [result["workload"] for result in results] == list(WORKLOADS)
    assert all(result["wrong_bytes"] == 0 < result["median_seconds"] for result in results)
    assert results[0]["per_second"] > 0


def test_bench_prints_a_table_and_explains_mistakes():
    assert "right" in python("-m", "gpuferry", "bench", "fine", "--shrink=256")
    assert "'[kv]' is not one of small" in python("-m", "gpuferry", "bench", "[kv]", status=1)
    assert "device: 'tpu'" in python("-m", "gpuferry", "bench", "--source=tpu", status=1)


def test_bench_reports_each_result_as_it_comes():
    command = [sys.executable, "-m", "gpuferry", "bench", "fine", "weights", "--shrink=256"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as bench:
        first = bench.stderr.readline()
        bench.communicate()
    assert re.fullmatch(r"fine on gpuferry: .*s, bare copy .*s, 0 wrong bytes\n", first)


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


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ("", "memcpy (local)" if STANDIN else "kernel (local)"),
        ("--two-daemons --prefill-ranks=2 --decode-ranks=3", "eager (tcp)"),
    ],
)
@pytest.mark.slow
def test_kv_handoff_gives_the_tokens_of_a_single_process(options, path):
    output = python(EXAMPLES / "kv_handoff.py", *MODEL, *options.split())
    assert "all 24 tokens equal" in output
    assert path in output


@pytest.mark.slow
def test_a_second_worker_takes_the_kept_model_and_generates_the_same_tokens():
    output = python(EXAMPLES / "kept_model.py", *MODEL)
    assert re.findall(r"worker \d+ (loaded|took)", output) == ["loaded", "took"]
    assert "the same tokens" in output


@pytest.mark.slow
def test_weight_sync_gives_the_replicas_the_trainers_logits():
    output = python(EXAMPLES / "weight_sync.py", *MODEL)
    assert "logits of all 2 replicas equal" in output
    assert sorted(re.findall(r"has version (\d)", output)) == list("0011")


@pytest.mark.slow
def test_kv_offload_brings_back_the_blocks_while_the_model_runs():
    output = python(EXAMPLES / "kv_offload.py", *MODEL)
    assert "by owner" in output
    assert "both requests got the tokens" in output


def test_demo_and_bench_across_two_daemons():
    assert "tcp " in python("-m", "gpuferry", "demo", "--two-daemons")
    output = python("-m", "gpuferry", "bench", "--two-daemons", "--shrink=256", "--json")
    results = json.loads(output)["results"]
    assert [(r["path"][:3], r["wrong_bytes"]) for r in results] == [("tcp", 0)] * 6


def test_bench_with_its_receiver_on_another_node(daemon, second_daemon):
    bench = "-m", "gpuferry", "bench", "--source=cpu", "--destination=cpu", "--shrink=256"
    serving = [sys.executable, *bench, "--serve", f"--target={second_daemon.run_dir}"]
    with subprocess.Popen(serving, stdout=subprocess.PIPE, text=True) as server:
        try:
            far = f"--target={daemon.run_dir}", f"--receiver={server.stdout.readline()}", "--json"
            results = json.loads(python(*bench, "small", "kv", *far))["results"]
        finally:
            server.kill()
    assert [(r["path"], r["wrong_bytes"]) for r in results] == [
        ("tcp eager", 0),
        ("tcp sockets", 0),
    ]
