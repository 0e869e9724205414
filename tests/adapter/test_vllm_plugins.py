"""The plug-ins in vLLM's own engine and worker, against a plain engine's tokens."""

import json
import os
import shutil
import subprocess
import sys
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.adapter.driven import BUILD, driven, needs
from tests.conftest import checked_daemon

LOAD = {"load_format": "gpuferry"}
KEEP = {**LOAD, "model_loader_extra_config": {"keep": True}}
UPDATE = {**LOAD, "weight_transfer_config": {"backend": "gpuferry"}}
# With LoRA, as with weights that it quantises, vLLM reloads layer by layer and not in place.
LORA = {"enable_lora": True, "dtype": "bfloat16"}
PARIS = 7042


def install(folder, name, version, entry_points=()):
    (info := folder / f"{name}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text("\n".join(entry_points))


@pytest.fixture(scope="module")
def node():
    with checked_daemon() as daemon:
        yield daemon


@pytest.fixture(scope="module")
def spawn(node, tmp_path_factory):
    needs("vllm", "test-vllm")
    site = tmp_path_factory.mktemp("site")
    # The project's own entry point is read from its source, in case the installed copy is older.
    project = tomllib.loads((BUILD.parent / "pyproject.toml").read_text())["project"]
    ours = project["entry-points"]["vllm.general_plugins"]["gpuferry"]
    points = ["[vllm.general_plugins]", f"gpuferry = {ours}"]
    points += ["[vllm.platform_plugins]", "standin = tests.adapter.vllm_cpu:find"]
    install(site, "standin", "0", points)
    env = {
        "PYTHONPATH": f"{BUILD / 'vllm'}:{site}:{os.environ['PYTHONPATH']}",
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "no_proxy": "127.0.0.1",
    }

    def spawn(kind="vllm_llm:Server", *arguments, daemon=node):
        process = driven(f"tests.adapter.{kind}", arguments, daemon, "vllm", site / "home", **env)
        return stack.enter_context(process)

    with ExitStack() as stack:
        yield spawn


@pytest.fixture(scope="module")
def server(spawn):
    return spawn()


@pytest.fixture(scope="module")
def smol(spawn):
    """A real model, with tied embeddings."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.safetensors"]
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)


def save_tiny(folder, seed, architecture="LlamaForCausalLM", fp8=False, tied=False):
    """A Llama with random weights. Its sizes do not divide evenly between two ranks."""
    import torch
    import transformers
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=4701,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.2,
        tie_word_embeddings=tied,
        architectures=[architecture],
    )
    tensors = {k: v.data for k, v in transformers.LlamaForCausalLM(config).named_parameters()}
    if fp8:
        config.quantization_config = {"quant_method": "fp8", "activation_scheme": "static"}
        for name in [it for it in tensors if "_proj" in it]:
            scale = tensors[f"{name}_scale"] = tensors[name].abs().max() / 448
            tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
            tensors[name.replace("weight", "input_scale")] = torch.tensor(0.05 + seed / 100)
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def kept(node):
    with node.connect() as ferry:
        return {it.name: it for it in ferry.regions().regions if it.name.startswith("vllm/")}


def bytes_read(node):
    with node.connect() as ferry:
        return sum(it.nbytes for it in ferry.transfers(label="vllm load", limit=4096).transfers)


def test_a_real_model_is_loaded_kept_and_taken_by_a_successor(spawn, server, node, smol):
    first, before = spawn(), bytes_read(node)
    plain = server("start", smol, {})
    assert plain[0][0] == PARIS
    assert first("start", smol, KEEP) == plain
    assert first("copies") == 1
    size = Path(smol, "model.safetensors").stat().st_size
    assert 0.99 * size < (read := bytes_read(node)) - before < size
    first.process.kill()

    assert server("start", smol, KEEP) == plain
    assert bytes_read(node) == read
    ((name, region),) = (it for it in kept(node).items() if Path(smol).name in it[0])
    assert 2 * size < region.nbytes < 2.1 * size  # In float32, with the tied tensor only once.
    assert "cannot be reloaded" in server("worker", "reload_weights")["error"]
    assert server("generate") == plain
    with node.connect() as ferry:
        ferry.drop(name)


KINDS = {
    "tied": ({"tied": True}, {}),
    "tied, with LoRA": ({"tied": True}, LORA),
    "derived": ({"architecture": "Derives"}, {}),
    "fp8": ({"fp8": True}, {"dtype": "bfloat16"}),
    "quantised on loading": ({}, {"dtype": "bfloat16", "quantization": "fp8_per_tensor"}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_weights_are_right_when_loaded_updated_and_kept(server, node, tmp_path, kind):
    shape, options = KINDS[kind]
    old, new = (save_tiny(tmp_path / str(seed), seed, **shape) for seed in (0, 1))
    plain_old, plain_new = (server("start", it, options) for it in (old, new))
    assert len(plain_old) == 8, plain_old
    assert plain_old != plain_new
    assert server("start", old, options | UPDATE) == plain_old
    assert server("send", new) == plain_new
    assert server("worker", "reload_weights") is None
    assert server("generate") == plain_old

    first = server("start", old, options | KEEP)
    if kind == "quantised on loading":  # With this kernel, vLLM cannot start from the result.
        assert "model.layers.0.self_attn.o_proj: Fp8PerTensorOnline" in first["error"]
        return
    assert first == plain_old
    read = bytes_read(node)
    assert server("start", old, options | KEEP) == plain_old
    assert bytes_read(node) == read


def test_experts_are_loaded_and_kept_but_not_updated_on_a_cpu(spawn, tmp_path):
    import transformers

    sizes = transformers.AutoConfig.from_pretrained(model := save_tiny(tmp_path, 0)).to_diff_dict()
    sizes = {name: it for name, it in sizes.items() if name not in ("model_type", "architectures")}
    config = transformers.MixtralConfig(**sizes, num_local_experts=4)
    transformers.MixtralForCausalLM(config).save_pretrained(model)
    server = spawn()  # A process that has run a dense model makes no group for experts.
    options = {"dtype": "bfloat16"}
    assert len(plain := server("start", model, options)) == 8
    for more in KEEP, KEEP, UPDATE:
        assert server("start", model, options | more) == plain
    assert "does not repack" in server("send", model)["error"]
    assert server("generate") == plain
    server.process.kill()


def test_kept_weights_are_not_taken_for_other_values_or_settings(server, tmp_path):
    model = save_tiny(tmp_path, 0)
    stale = server("start", model, KEEP)
    before = (file := tmp_path / "model.safetensors").stat()
    save_tiny(tmp_path, 1)  # The files' headers and sizes stay the same.
    os.utime(
        file, ns=(before.st_atime_ns, before.st_mtime_ns)
    )  # As from an archive of fixed times.
    for options in {}, {"dtype": "bfloat16"}, {"hf_overrides": {"num_hidden_layers": 1}}:
        assert server("start", model, options | KEEP) == server("start", model, options) != stale


def test_kept_weights_are_counted_only_by_servers_that_would_take_them(server, tmp_path):
    model = save_tiny(tmp_path, 0)
    assert server("kept_bytes", model, KEEP) == 0
    server("start", model, KEEP)
    size = (tmp_path / "model.safetensors").stat().st_size
    for options in {}, {"seed": 5, "served_model_name": "b", "gpu_memory_utilization": 0.3}:
        assert server("kept_bytes", model, KEEP | options) > size
    assert server("kept_bytes", model, LOAD) == 0


@pytest.mark.parametrize(
    "options",
    [{"max_num_batched_tokens": 1024}, {"max_num_seqs": 16}],
    ids=str,
)
def test_flags_that_size_a_models_buffers_have_other_kept_weights(server, tmp_path, options):
    server("start", model := save_tiny(tmp_path, 0), KEEP)
    assert server("kept_bytes", model, KEEP | options) == 0


@pytest.mark.parametrize("file", ["hf_quant_config.json", "2_Dense/model.safetensors"])
def test_the_other_files_that_vllm_reads_have_other_kept_weights(server, tmp_path, file):
    (tmp_path / "2_Dense").mkdir()
    (tmp_path / "modules.json").write_text("[]")
    (tmp_path / file).write_text("{}")
    server("start", model := save_tiny(tmp_path, 0), KEEP)
    assert server("kept_bytes", model, KEEP) > 0
    (tmp_path / file).write_text("{ }")
    assert server("kept_bytes", model, KEEP) == 0


def test_replicas_that_start_at_once_or_later_do_not_share_buffers(spawn, server, node, tmp_path):
    model, other = save_tiny(tmp_path, 0, "Caches"), spawn()
    plain, before = other("start", model, {}), kept(node).keys()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda it: it("start", model, KEEP), (server, other))) == [plain] * 2
    assert len(kept(node).keys() - before) == 1
    read = bytes_read(node)
    for _ in range(2):
        assert other("start", model, KEEP) == plain
    assert server("generate") == plain
    assert bytes_read(node) == read
    other.process.kill()


def test_a_draft_model_is_not_kept(server, node, tmp_path):
    server("start", save_tiny(tmp_path / "target", 0), KEEP)
    before, read = kept(node).keys(), bytes_read(node)
    assert server("load_draft", save_tiny(tmp_path / "draft", 1)) is None
    assert bytes_read(node) > read
    assert kept(node).keys() == before


@pytest.mark.parametrize(
    ("architecture", "cause"),
    [
        ("Hides", "cannot be kept: vLLM does not rebuild bias"),
        ("Rescales", "cannot be kept: vLLM does not rebuild model.norm.weight"),
        ("Repacks", "model.layers.1.mlp.down_proj: Repacking does not support"),
        ("Overwritten", "cannot be kept: its files changed"),
    ],
    ids=["hidden", "processed twice", "repacked", "overwritten"],
)
def test_what_a_successor_would_get_wrong_is_refused(server, node, tmp_path, architecture, cause):
    model, before = save_tiny(tmp_path, 0, architecture), kept(node).keys()
    assert cause in server("start", model, KEEP)["error"]
    assert kept(node).keys() == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (KEEP | UPDATE, "--weight-transfer-config would change"),
        (KEEP | {"enable_sleep_mode": True}, "--enable-sleep-mode would change"),
        (LOAD | {"model_loader_extra_config": {"kep": True}}, "kep\n  Extra inputs"),
        (LOAD | {"model_loader_extra_config": {"ttl": -1}}, "ttl\n  Input should be greater"),
    ],
    ids=["updates", "sleep", "unknown", "ttl"],
)
def test_options_that_cannot_work_are_refused(server, tmp_path, options, cause):
    assert cause in server("start", save_tiny(tmp_path, 0), options)["error"]


def test_a_pickled_checkpoint_is_refused(server, tmp_path):
    model = save_tiny(tmp_path, 0)
    shutil.move(tmp_path / "model.safetensors", tmp_path / "pytorch_model.bin")
    assert "reads only safetensors" in server("start", model, LOAD)["error"]


@pytest.mark.parametrize("options", [{}, LORA], ids=["in place", "by layer"])
def test_a_failed_update_says_why_and_the_next_one_works(server, tmp_path, options):
    old, new = (save_tiny(tmp_path / str(seed), seed) for seed in (0, 1))
    plain_new, plain_old = server("start", new, options), server("start", old, options | UPDATE)

    def update(info):
        server("worker", "start_weight_update")
        return server("worker", "update_weights", info)["error"]

    assert "call init_weight_transfer_engine first" in update({"version": 1})
    assert server("send", old) == plain_old
    assert "Unavailable" in update({"version": 2})  # That trainer has gone.
    assert server("generate") == plain_old
    for left_out, named in (
        ("model.layers.1.self_attn.k_proj.weight", "layers.1.self_attn.qkv_proj."),
        ("model.layers.0.mlp.down_proj.weight", "layers.0.mlp.down_proj.weight"),
        ("lm_head.weight", "lm_head.weight"),
    ):
        assert named in server("send", new, [left_out])["error"]
        assert server("send", new) == plain_new
        assert server("send", old) == plain_old

    # It has scales, which this model has no place for.
    assert "scale" in server("send", save_tiny(tmp_path / "fp8", 1, fp8=True))["error"]
    assert server("send", new) == plain_new


def test_a_model_that_an_update_has_left_in_pieces_takes_no_other(server, tmp_path):
    model = save_tiny(tmp_path, 0, "Fails")
    assert len(server("start", model, LORA | UPDATE)) == 8
    assert "MemoryError" in server("send", model)["error"]
    assert "restart the server" in server("send", model)["error"]


def test_a_trainer_whose_parameters_move_keeps_its_own_weights(server, tmp_path):
    own, other = (save_tiny(tmp_path / str(seed), seed) for seed in (0, 1))
    plain_own, plain_other = server("start", own, {}), server("start", other, UPDATE)
    assert server("send_swapped", own, other) == [plain_own, plain_other, plain_own]


def test_a_sharded_trainer_on_another_node(spawn, server, second_daemon, tmp_path):
    old, new = (save_tiny(tmp_path / str(seed), seed, tied=True) for seed in (0, 1))

    class Routes(BaseHTTPRequestHandler):
        """Stands in for those of vLLM's HTTP server."""

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
            failure = server("worker", self.path[1:], *body.values())
            self.send_response(500 if failure else 200)
            self.end_headers()
            self.wfile.write(b"{}")

    with HTTPServer(("127.0.0.1", 0), Routes) as http, ThreadPoolExecutor(2) as pool:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        plain = server("start", new, {})
        assert server("start", old, UPDATE) != plain
        shared = str(tmp_path / "store"), new, f"http://127.0.0.1:{http.server_port}"
        ranks = [spawn("vllm_trainer:Rank", it, *shared, daemon=second_daemon) for it in "01"]

        def send(factor):
            return list(pool.map(lambda rank: rank("send", factor), ranks))

        for factor, is_same in (1, True), (2, False), (0.5, True):
            assert send(factor) == [None, None]
            assert (server("generate") == plain) == is_same
        for error in pool.map(lambda rank: rank("send_after_forward"), ranks):
            assert "model.embed_tokens.weight: its shape was" in error
        list(pool.map(lambda rank: rank("move"), ranks))
        assert send(2) == [None, None]
        assert server("generate") != plain
        assert send(0.5) == [None, None]
        assert server("generate") == plain
        server("worker", "shutdown_weight_transfer_engine")
        first, second = send(1)
        assert "500" in first
        assert "rank 0 of the trainer failed" in second
        http.shutdown()


def test_the_connectors_ask_for_a_cache_that_has_descriptors(server):
    config = {"kv_connector": "NixlConnector", "kv_role": "kv_producer", "kv_buffer_device": "cuda"}
    assert server("cache_access", config) == "REGISTERS|EXPORTS_FABRIC"
    config["kv_connector_module_path"] = "gpuferry.integrations.vllm.connector"
    for change, access in (
        ({}, "REGISTERS|EXPORTS_FD"),
        ({"kv_connector": "NixlPushConnector"}, "REGISTERS|EXPORTS_FD"),
        ({"kv_buffer_device": "cpu"}, "IN_PROCESS"),
        (
            {"kv_connector_extra_config": {"transfer_mode": "push"}},
            "name NixlPushConnector instead",
        ),
    ):
        assert server("cache_access", config | change).endswith(access)


def test_tensors_stay_valid_across_batches_and_files(ferry, tmp_path, monkeypatch):
    import torch
    from safetensors.torch import save_file

    from gpuferry.integrations.vllm import _reading

    monkeypatch.setattr(_reading, "BATCH_BYTES", 100)
    shapes, saved = [(), (0, 3), (40,), (3, 5), (64, 2)], {}
    for file in "ab":
        tensors = {f"{file}{at}": torch.randn(it).bfloat16() for at, it in enumerate(shapes * 2)}
        save_file(tensors, tmp_path / file)
        saved |= tensors
    del saved["b3"]
    files = [str(tmp_path / it) for it in "ab"]
    read = dict(_reading.read_tensors(ferry, files, "cpu", saved.__contains__))
    assert list(read) == list(saved)
    assert all(torch.equal(read[name], saved[name]) for name in saved)


def test_another_version_of_vllm_is_told_so_and_still_starts(tmp_path):
    install(tmp_path, "vllm", "0.36.0")
    program = "from gpuferry.integrations.vllm import register; register(); print('started')"
    program += "; import gpuferry.integrations.vllm.connector"
    env = {**os.environ, "PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    ran = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert ran.stdout == "started\n"
    warning, *_, error = ran.stderr.splitlines()
    assert all("fit vLLM 0.35, but vLLM 0.36.0 is installed" in it for it in (warning, error))
