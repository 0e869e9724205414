"""The manual's samples run, and its links lead somewhere."""

import hashlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer

import gpuferry
from gpuferry.cli.main import app
from gpuferryd.config import loading
from tests.conftest import checked_daemon

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def hand_over(sample, decode, prefill):
    """Run a sample's two workers, each with these names. The second runs when it gets the token."""
    first, second = sample.split("# prefill worker")

    def send(token):
        prefill["token"] = token
        exec(f"#{second}", prefill)

    decode["send"] = send
    exec(first, decode)


def test_the_readmes_example(daemon, monkeypatch):
    monkeypatch.setenv("GPUFERRY_RUN_DIR", daemon.run_dir)
    full, empty = [np.arange(24).reshape(2, 4, 3)], [np.zeros((2, 4, 3), int)]
    decode = {"kv_tensors": empty, "dst_ids": [1, 2]}
    prefill = {"gpuferry": gpuferry, "kv_tensors": full, "src_ids": [3, 0]}
    hand_over(*samples(PAGES[0], "python"), decode, prefill)
    with decode["ferry"], prefill["ferry"]:
        assert np.array_equal(empty[0][:, 1:3], full[0][:, [3, 0]])


def test_the_sample_of_a_lease_by_layer(ferry, other):
    full = {f"layer.{at}": np.arange(24).reshape(2, 4, 3) + at for at in range(2)}
    empty = {name: np.zeros_like(layer) for name, layer in full.items()}
    decode = {"kv": other.register(empty), "dst_ids": [1, 2]}
    prefill = {"ferry": ferry, "mine": ferry.register(full), "src_ids": [3, 0]}
    hand_over(*samples(ROOT / "docs/leases.md", "python"), decode, prefill)
    assert all(np.array_equal(empty[it][:, 1:3], full[it][:, [3, 0]]) for it in full)


def test_the_sample_that_keeps_a_model(daemon):
    import torch

    (sample,) = samples(ROOT / "docs/restarts.md", "python")
    saved = torch.nn.Linear(2, 3).state_dict()
    for checkpoint in saved, None:
        with daemon.connect() as ferry:
            model = torch.nn.Linear(2, 3, device="meta")
            given = {"ferry": ferry, "model": model, "checkpoint": checkpoint, "device": "cpu"}
            exec(sample, {"gpuferry": gpuferry, "torch": torch, **given})
            assert torch.equal(model.weight, saved["weight"])
    with daemon.connect() as ferry:
        ferry.drop("llama-8b")


TUTORIAL = ROOT / "docs/tutorial.md"


@pytest.mark.parametrize("step", range(3))
def test_the_tutorials_programs_print_what_it_says(step, tmp_path):
    programs, outputs = samples(TUTORIAL, "python"), samples(TUTORIAL, "text")
    assert len(programs) == len(outputs) == 3
    (path := tmp_path / "program.py").write_text(programs[step])
    assert subprocess.check_output([sys.executable, path], text=True) == outputs[step]


@pytest.mark.parametrize("name", ["architecture.md", "extending.md"])
def test_the_files_that_a_page_leads_through_exist(name):
    folders = "service", "clients/python", "clients/node/src", "protos", "tests"
    files = [ROOT / "pyproject.toml", *(it for top in folders for it in (ROOT / top).rglob("*"))]
    named = re.findall(r"`([\w/]+\.(?:py|proto|toml)|[\w/]+/)`", (ROOT / "docs" / name).read_text())
    assert len(named) > 20
    paths = [str(file) for file in [*files, *(ROOT / top for top in (*folders, "clients"))]]
    assert [it for it in named if not any(p.endswith("/" + it.rstrip("/")) for p in paths)] == []


def test_the_tenants_in_the_operations_page(tmp_path):
    (sample,) = samples(ROOT / "docs/operations.md", "toml")
    (tmp_path / "config").write_text(sample)
    assert loading.load([f"--config={tmp_path}/config"]).tenants["serving"].weight == 3


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_certificates_of_the_page_on_deploying_join_two_nodes(tmp_path, monkeypatch):
    (sample,) = (it for it in samples(ROOT / "docs/deploying.md", "sh") if "openssl" in it)
    monkeypatch.chdir(tmp_path)
    subprocess.run(["bash", "-ec", sample.replace("10.0.0.5", "127.0.0.1")], check=True)
    certificates = {"tls_cert": "tls.crt", "tls_key": "tls.key", "tls_ca": "ca.crt"}
    with (
        checked_daemon(**certificates) as here,
        checked_daemon(**certificates) as there,
        here.connect() as ferry,
        there.connect() as owner,
    ):
        (owned := owner.allocate(2)).write(b"ok")
        ferry.get(ferry.open(owned.share()), mine := ferry.allocate(2)).wait()
        assert mine.read() == b"ok"


def test_our_commands_are_understood_as_written(tmp_path, monkeypatch):
    """Most name addresses off loopback, so they are parsed and not started."""
    monkeypatch.chdir(tmp_path)
    for name in "node.pem", "node.key", "ca.pem":
        Path(name).touch()
    blocks = (it for page in PAGES for kind in ("sh", "console") for it in samples(page, kind))
    lines = (line for block in blocks for line in block.replace("\\\n", " ").splitlines())
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("gpuferry")]
    assert {command[0] for command in commands} == {"gpuferry", "gpuferryd"}
    for program, *arguments in commands:
        if program == "gpuferryd":
            loading.load(arguments)
        else:
            typer.main.get_command(app).commands[arguments[0]].make_context("", arguments[1:])


def test_the_chart_shows_todays_figures():
    sweeps = b"".join(path.read_bytes() for path in sorted((ROOT / "docs/sweep").glob("*.json")))
    assert sweeps
    assert hashlib.sha256(sweeps).hexdigest() in (ROOT / "docs/benchmarks.svg").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", it.replace(" ", "-")) for it in headings]
