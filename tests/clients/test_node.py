"""The Node.js client. Its own suite runs here, beside the tests that need a fault or Python."""

import json
import os
import shutil
import signal
import subprocess
import tarfile
from contextlib import contextmanager

import pytest

import gpuferry
from tests.clients.manual import ROOT, examples
from tests.conftest import checked_daemon
from tests.support.nodes import EVERYTHING, nodes

PACKAGE = ROOT / "clients/node"
LOCKED = json.loads((PACKAGE / "package-lock.json").read_text())["packages"]
PRELUDE = """
import assert from "node:assert/strict";
import { once } from "node:events";
import { connect, TimeoutError } from "gpuferry";
const pause = (line) => (console.log(line), once(process.stdin, "data"));
"""


def run(*command, cwd=PACKAGE, **env):
    ended = subprocess.run(
        command, cwd=cwd, env={**os.environ, **env}, capture_output=True, text=True, timeout=120
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@contextmanager
def script(source, **env):
    """Yields a function that lets the script pass its `pause`s. It must end by itself, and well."""
    with subprocess.Popen(
        ["node", "--input-type=module", "--eval", f"{PRELUDE}{source}process.stdin.destroy();"],
        cwd=PACKAGE,
        env={**os.environ, **env},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as node:

        @contextmanager
        def paused(line):
            assert node.stdout.readline() == f"{line}\n"
            yield
            print(file=node.stdin, flush=True)

        try:
            yield paused
            assert node.wait(30) == 0
        finally:
            node.kill()


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Packing builds first, so every test sees today's source and protos."""
    if not shutil.which("npm") or not (PACKAGE / "node_modules").is_dir():
        pytest.skip("needs Node.js, and `npm ci` in clients/node")
    directory = tmp_path_factory.mktemp("archive")
    run("npm", "pack", "--offline", "--pack-destination", directory)
    return next(directory.glob("*.tgz"))


built = pytest.mark.usefixtures("archive")


def test_the_lock_file_names_no_registry():
    assert all("integrity" in entry for path, entry in LOCKED.items() if path)
    assert not [path for path, entry in LOCKED.items() if "resolved" in entry]


@built
def test_its_own_suite(daemon, second_daemon):
    suite = "--test-reporter=tap", "dist/test/client.test.js"
    report = run("node", *suite, NEAR=daemon.run_dir, FAR=second_daemon.run_dir)
    assert "\nok 1 " in report


def test_the_packed_client_hands_off_elsewhere(archive, daemon, second_daemon, between, tmp_path):
    # Installed by hand, to need no registry: the archive and its run-time dependencies alone.
    for path, entry in LOCKED.items():
        if path and not entry.get("dev"):
            shutil.copytree(PACKAGE / path, tmp_path / path, dirs_exist_ok=True)
    with tarfile.open(archive) as packed:
        packed.extractall(tmp_path, filter="data")
    (tmp_path / "package").rename(tmp_path / "node_modules/gpuferry")
    shutil.copy(PACKAGE / "dist/examples/handoff.js", tmp_path / "handoff.mjs")
    output = run("node", "handoff.mjs", daemon.run_dir, second_daemon.run_dir, cwd=tmp_path)
    assert output == f"req-17: {10 << 20} bytes arrived intact by {between}\n"


@built
def test_the_manuals_example_reaches_a_python_client(daemon, owner):
    inbox = owner.allocate(12)
    env = {"GPUFERRY_RUN_DIR": daemon.run_dir, "TOKEN": inbox.share(write=True)}
    assert "nbytes: 12n" in run("node", "--input-type=module", "--eval", examples("js"), **env)
    assert inbox.receive(timeout=5) == b"req-17"
    assert inbox.read() == b"hello, ferry"


@built
def test_over_mutual_tls(tmp_path):
    authority = pytest.importorskip("tests.support.certificates").Authority()
    files = {name: str(path) for name, path in authority.issue(tmp_path / "client").items()}
    source = """
        import { readFileSync } from "node:fs";
        import { credentials as grpc } from "@grpc/grpc-js";
        const { TARGET, tls_ca, tls_key, tls_cert } = process.env;
        await assert.rejects(connect(TARGET, { timeout: 0.3 }), { code: "UNAVAILABLE" });
        const files = [tls_ca, tls_key, tls_cert].map((path) => readFileSync(path));
        const ferry = await connect(TARGET, { credentials: grpc.createSsl(...files) });
        const region = await ferry.allocate(3);
        await region.write(Buffer.from("tls"));
        await pause("written");
        assert.equal(String(await region.read()), "tls");
        await ferry.close();
    """
    with (
        checked_daemon(api_listen="127.0.0.1:0", **authority.issue(tmp_path / "daemon")) as daemon,
        daemon.connect() as local,
        script(source, TARGET=f"grpc://{local.status().api_address}", **files) as paused,
        paused("written"),
    ):
        assert len(local.status().clients) == 2


@built
def test_a_partition_times_out_cancels_and_leaves_an_outcome_unknown():
    source = """
        const ferry = await connect();
        const [mine, theirs] = [await ferry.allocate(100), await ferry.open(process.env.TOKEN)];
        await (await ferry.put(mine, theirs)).wait();
        await pause("linked");
        const sent = await ferry.put(mine, theirs);
        const queued = await ferry.put(mine, await ferry.allocate(100), { after: [sent] });
        await assert.rejects(queued.wait({ timeout: 0.05 }), TimeoutError);
        await queued.cancel();
        await assert.rejects(queued.wait(), { message: "the transfer was cancelled" });
        await assert.rejects(queued.wait(), { code: "CANCELLED", outcomeUnknown: false });
        await assert.rejects(sent.wait(), { code: "UNAVAILABLE", outcomeUnknown: true });
        await ferry.close();
    """
    with (
        nodes(size=100, peer_timeout=3) as world,
        script(source, GPUFERRY_RUN_DIR=world.here.run_dir, TOKEN=world.token) as paused,
        paused("linked"),
    ):
        world.proxy.stalled = EVERYTHING


@built
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_nothing_hangs_on_a_lost_daemon(fate):
    source = """
        const ferry = await connect(undefined, { timeout: 1 });
        const [mine, other] = [await ferry.allocate(8), await ferry.allocate(8 << 20)];
        const transfer = await ferry.put(mine, other.spans(0, 8));
        await pause("submitted");
        await Promise.all([
          assert.rejects(transfer.wait(), { code: "UNAVAILABLE", outcomeUnknown: true }),
          assert.rejects(mine.receive(), { code: "UNAVAILABLE" }),
          assert.rejects(other.read(), { code: "UNAVAILABLE" }),
          assert.rejects(other.write(Buffer.alloc(8 << 20)), { code: "UNAVAILABLE" }),
        ]);
        await ferry.close();
        await pause("closed");
    """
    with gpuferry.embedded() as daemon, script(source, GPUFERRY_RUN_DIR=daemon.run_dir) as paused:
        try:
            with paused("submitted"):
                os.kill(daemon.pid, fate)
            with paused("closed"):
                pass
        finally:
            os.kill(daemon.pid, signal.SIGCONT)
