"""Daemons and clients that are given no directory, as root and as other users."""

import os
import random
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

SYSTEM = "/run/gpuferry"
CLIENT = """
import sys, gpuferry
print(flush=True)
try:
    ferry = gpuferry.connect(timeout=float(sys.argv[1]), reconnect=float(sys.argv[1]))
    while True:
        print(ferry.status().pid, flush=True)
        input()
except gpuferry.Error as error:
    print(type(error).__name__, error, flush=True)
"""


class Machine:
    """A mount namespace with an empty /run, and two users that nobody else is."""

    def __init__(self, stack):
        self._stack = stack
        self.user = random.randrange(1 << 24, 1 << 30)
        self.other, self.own_dir = self.user + 1, Path(f"/tmp/gpuferry-{self.user}")
        stack.callback(subprocess.run, ["rm", "-rf", self.own_dir], check=True)
        script = "mount -t tmpfs -o mode=755 run /run && echo ready && read line"
        self._holder = self._start("unshare", "--mount", "sh", "-c", script)
        if self._holder.stdout.readline() != "ready\n":
            stop = pytest.fail if "MUST_RUN" in os.environ else pytest.skip
            stop("making namespaces needs root: run `make test-containers` as root")
        self._enter = "nsenter", f"--target={self._holder.pid}", "--mount"

    def _start(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        env = {name: it for name, it in os.environ.items() if not name.startswith("GPUFERRY_")}
        process = self._stack.enter_context(subprocess.Popen(command, text=True, env=env, **pipes))
        self._stack.callback(process.kill)
        return process

    def shell(self, script):
        subprocess.run([*self._enter, "sh", "-ec", script], check=True)

    def python(self, user, *arguments):
        ids = f"--reuid={user}", f"--regid={user}", "--clear-groups"
        # The interpreter may lie in root's home. This lets a user read it, and write nothing more.
        reading = "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"
        return self._start(*self._enter, "setpriv", *ids, *reading, sys.executable, *arguments)

    def daemon(self, user, serves, *flags):
        process = self.python(user, "-m", "gpuferryd", "--log-format=text", *flags)
        seen = []
        for line in process.stdout:
            if line.endswith(f"serving {serves}\n"):
                return process
            assert "serving /" not in line
            seen.append(line)
        pytest.fail("".join(seen))

    def refusal(self, user):
        process = self.python(user, "-m", "gpuferryd")
        assert process.wait(60) == 1
        return process.stdout.read()

    def client(self, user, timeout=60):
        process = self.python(user, "-c", CLIENT, str(timeout))
        assert process.stdout.readline() == "\n"
        return process


def answer(client):
    """The pid of its daemon, or its error. The lines between are its log."""
    return next(it for it in client.stdout if not it.startswith(("lost", "reconnected"))).strip()


def ask_again(client):
    print(file=client.stdin, flush=True)
    return answer(client)


def stop(daemon):
    daemon.kill()
    daemon.wait()


@pytest.fixture
def machine():
    with ExitStack() as stack:
        yield Machine(stack)


@pytest.mark.parametrize("root_ran_one", [False, True])
def test_a_user_needs_no_setting(machine, root_ran_one):
    if root_ran_one:
        machine.shell(f"mkdir {SYSTEM}; touch {SYSTEM}/daemon.lock")
    early = machine.client(machine.user)
    daemon = machine.daemon(machine.user, machine.own_dir)
    assert answer(early) == str(daemon.pid)
    assert (
        f"pid {daemon.pid}"
        in machine.python(machine.user, "-m", "gpuferry", "status").stdout.read()
    )
    assert machine.own_dir.stat().st_mode & 0o777 == 0o700
    assert f"no daemon at {SYSTEM} or /tmp/" in answer(machine.client(machine.other, 0.1))
    for command in "status", "transfers":
        assert (
            "start gpuferryd"
            in machine.python(machine.other, "-m", "gpuferry", command).stdout.read()
        )


@pytest.mark.parametrize("as_root", [True, False])
def test_the_systems_daemon_is_found_by_a_client_that_starts_first(machine, as_root):
    stop(machine.daemon(machine.user, machine.own_dir))  # Its socket stays behind.
    early = machine.client(machine.user)
    if not as_root:
        machine.shell(f"install -d -o {machine.other} {SYSTEM}")
    daemon = machine.daemon(0 if as_root else machine.other, SYSTEM, "--socket-mode=666")
    assert answer(early) == str(daemon.pid)
    assert f"may not write {SYSTEM}" in machine.refusal(machine.user)


def test_the_systems_daemon_comes_first_and_keeps_its_clients_through_a_restart(machine):
    machine.daemon(machine.user, machine.own_dir)
    daemon = machine.daemon(0, SYSTEM, "--socket-mode=666")
    client = machine.client(machine.user)
    assert answer(client) == str(daemon.pid)
    daemon.terminate()
    daemon.wait()
    successor = machine.daemon(0, SYSTEM, "--socket-mode=666")
    assert ask_again(client) == str(successor.pid)


def test_a_container_whose_volume_cannot_be_written_does_not_serve_elsewhere(machine):
    machine.shell(f"mkdir {SYSTEM}; mount -t tmpfs -o mode=755 volume {SYSTEM}")
    assert f"may not write {SYSTEM}" in machine.refusal(machine.user)


def foreign_daemon(machine):
    machine.shell(f"install -d -m 777 -o {machine.other} {machine.own_dir}")
    flags = f"--run-dir={machine.own_dir}", "--socket-mode=666"
    machine.daemon(machine.other, machine.own_dir, *flags)


@pytest.mark.parametrize("kind", ["another's", "link", "open to all"])
def test_a_directory_that_is_not_the_users_alone_is_refused(machine, kind):
    if kind == "another's":
        foreign_daemon(machine)
    elif kind == "link":
        machine.shell(f"install -d -o {machine.user} /run/mine; ln -s /run/mine {machine.own_dir}")
    else:
        machine.shell(f"install -d -m 777 -o {machine.user} {machine.own_dir}")
    assert "not a directory of yours alone" in machine.refusal(machine.user)
    assert "not a directory of yours alone" in answer(machine.client(machine.user, 0.1))


def test_a_client_does_not_reconnect_to_a_directory_that_has_changed_hands(machine):
    daemon = machine.daemon(machine.user, machine.own_dir)
    client = machine.client(machine.user, timeout=10)
    assert answer(client) == str(daemon.pid)
    stop(daemon)
    shutil.rmtree(machine.own_dir)
    foreign_daemon(machine)
    assert "not a directory of yours alone" in ask_again(client)
