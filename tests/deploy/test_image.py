"""The image under podman, given the users, capabilities and mounts that the chart asks for."""

import json
import os
import re
import uuid
from contextlib import ExitStack

import pytest

from tests.deploy import chart
from tests.deploy.programs import DEPLOY, attempt, lacking, output
from tests.support.certificates import Authority
from tests.support.processes import eventually

IMAGE = os.environ.get("TEST_IMAGE")
# Podman's own limits may be more than this process is allowed to give.
RUN = ["run", "--ulimit=nofile=1024", "--ulimit=nproc=4096", "--ulimit=memlock=65536"]
IPC_LOCK = 1 << 14
LOCK_MEMORY = """
import ctypes, mmap
memory = mmap.mmap(-1, 64 << 20)
print(ctypes.CDLL(None).mlock(ctypes.byref(ctypes.c_char.from_buffer(memory)), 64 << 20))
"""


@pytest.fixture(autouse=True)
def image():
    if not IMAGE:
        lacking("TEST_IMAGE names no image: run `make test-image`")


def once(*arguments):
    return attempt("podman", *RUN, "--rm", "--network=none", *arguments)


@pytest.fixture
def start():
    """Starts a container, which ends with the test, and waits for the image's health check."""
    with ExitStack() as stack:

        def start(*arguments):
            name = f"gpuferry-test-{uuid.uuid4().hex[:8]}"
            stack.callback(attempt, "podman", "rm", "--force", "--time=0", name)
            output("podman", *RUN, "--detach", "--network=none", "--name", name, *arguments)

            def healthy():
                assert state(name)["Running"], attempt("podman", "logs", name).stderr
                return attempt("podman", "healthcheck", "run", name).returncode == 0

            eventually(healthy, 60)
            return name

        yield start


def state(name):
    return json.loads(output("podman", "inspect", name))[0]["State"]


def _access(mount):
    return "ro" if mount.get("readOnly") else "rw"


def as_in_pod(pod, container, volumes):
    """Podman's arguments for one of a pod's containers."""
    rights = {**pod["securityContext"], **container["securityContext"]}
    groups = [*rights.get("supplementalGroups", []), *filter(None, [rights.get("fsGroup")])]
    return [
        f"--user={rights['runAsUser']}:{rights['runAsGroup']}",
        *(f"--group-add={group}" for group in groups),
        *(f"--cap-drop={name}" for name in rights["capabilities"]["drop"]),
        *(f"--cap-add={name}" for name in rights["capabilities"].get("add", [])),
        *([] if rights["allowPrivilegeEscalation"] else ["--security-opt=no-new-privileges"]),
        f"--read-only={rights['readOnlyRootFilesystem']}",
        "--read-only-tmpfs=false",
        *(f"--env={name}={value}" for name, value in chart.environment(container).items()),
        *(
            f"--volume={volumes[it['name']]}:{it['mountPath']}:{_access(it)}"
            for it in container["volumeMounts"]
        ),
        IMAGE,
        *chart.command(container),
    ]


def make_volumes(objects, node):
    """Under `node`, which stands for the node's root, and with the owners that a kubelet gives."""
    pod, volumes = chart.pod(objects), {}
    for volume in pod["volumes"]:
        path = volume["hostPath"]["path"] if "hostPath" in volume else volume["name"]
        folder = volumes[volume["name"]] = node / path.lstrip("/")
        folder.mkdir(parents=True)
        folder.chmod(0o777 if "emptyDir" in volume else 0o755)
        if "configMap" in volume:
            for name, text in chart.find(objects, "ConfigMap")["data"].items():
                (folder / name).write_text(text)
        if "secret" in volume:
            files = Authority().issue(folder).values()
            for file, name in zip(files, ("tls.crt", "tls.key", "ca.crt"), strict=True):
                os.chown(file, 0, pod["securityContext"]["fsGroup"])
                file.chmod(volume["secret"]["defaultMode"])
                file.rename(folder / name)
    return volumes


def test_the_demo_runs_and_pyverbs_loads():
    done = once("--cap-drop=ALL", IMAGE, "gpuferry", "demo")
    assert "every byte is right" in done.stdout, done.stderr
    program = "from gpuferryd.transports.rdma import verbs; print(verbs.load().qp.__file__)"
    assert once(IMAGE, "python", "-c", program).stdout.startswith("/usr/lib/python3/")


def test_its_pyverbs_drives_a_nic():
    program = """
import gpuferry
with gpuferry.embedded(require_rdma=True) as here, gpuferry.embedded() as there:
    with here.connect() as ferry, there.connect() as owner:
        token = owner.allocate(1 << 20).share(write=True)
        print(ferry.put(ferry.allocate(1 << 20), token).wait().transport)
"""
    nic = DEPLOY.parent / "build/null_nic.so"
    preloaded = f"--volume={nic}:/nic.so:ro", "--env=LD_PRELOAD=/nic.so", "--env=NULL_NIC=/tmp"
    done = once(*preloaded, IMAGE, "python", "-c", program)
    assert done.stdout == "rdma\n", done.stderr


def test_the_manual_names_the_nics_for_which_it_registers_dma_bufs():
    search = "grep -l ibv_cmd_reg_dmabuf_mr /usr/lib/*/libibverbs/*.so"
    providers = re.findall(r"lib(\w+)-rdmav", once(IMAGE, "sh", "-c", search).stdout)
    manual = (DEPLOY.parent / "docs/deploying.md").read_text()
    assert sorted(providers) == sorted(re.findall(r"(?m)^\| `(\w+)` \|", manual))
    version = once(IMAGE, "dpkg-query", "--show", "--showformat=${Version}", "ibverbs-providers")
    assert f"rdma-core {version.stdout.partition('.')[0]}" in manual


def test_it_is_not_root_and_its_health_check_follows_the_daemon(start):
    name = start("--read-only", "--volume=/run/gpuferry", "--cap-drop=ALL", IMAGE)
    assert "Uid:\t7470" in output("podman", "exec", name, "cat", "/proc/1/status")
    output("podman", "exec", name, "rm", "/run/gpuferry/grpc.sock")
    assert attempt("podman", "healthcheck", "run", name).stdout.strip() == "unhealthy"


def test_with_ipc_lock_lifts_the_memlock_limit_or_says_why_not():
    lock = "python", "-c", LOCK_MEMORY
    assert once(IMAGE, *lock).stdout == "-1\n"
    assert once("--cap-add=IPC_LOCK", IMAGE, "with-ipc-lock", *lock).stdout == "0\n"
    refused = once(IMAGE, "with-ipc-lock", *lock)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "add IPC_LOCK" in refused.stderr


@pytest.mark.parametrize("rdma", [False, True], ids=["tcp", "rdma"])
def test_the_chart_s_pod_serves_the_example_workload(start, tmp_path, rdma):
    values = chart.example("values")
    values["rdma"] |= {"enabled": rdma, "required": False}
    values["gpus"]["required"] = False
    values["network"]["peers"] = ["127.0.0.0/8"]
    objects = chart.render(values)
    pod, volumes = chart.pod(objects), make_volumes(objects, tmp_path)
    for _ in "first start", "after an upgrade":
        done = once(*as_in_pod(pod, pod["initContainers"][0], volumes))
        assert done.returncode == 0, done.stderr
    (container,) = pod["containers"]
    name = start(*as_in_pod(pod, container, volumes))

    status = output("podman", "exec", name, "cat", "/proc/1/status")
    assert int(re.search(r"CapEff:\t(\w+)", status)[1], 16) == (IPC_LOCK if rdma else 0)
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    for probe in "startupProbe", "livenessProbe", "readinessProbe":
        get = container[probe]["httpGet"]
        url = f"http://127.0.0.1:{ports[get['port']]}{get['path']}"
        program = f"import urllib.request as web; print(web.urlopen({url!r}).status)"
        assert output("podman", "exec", name, "python", "-c", program) == "200\n"

    workload = chart.example("workload")["spec"]
    client = {**workload["containers"][0], "args": ["cpu"]}
    volume = chart.find(chart.examples("tenant"), "PersistentVolume", "gpuferry-inference")
    sockets = {"gpuferry": f"{tmp_path}{volume['spec']['hostPath']['path']}"}
    done = once(*as_in_pod(workload, client, sockets))
    assert done.stdout.endswith("every byte is right\n"), done.stderr
    del workload["securityContext"]["supplementalGroups"]
    assert "ermission" in once(*as_in_pod(workload, client, sockets)).stderr

    output("podman", "stop", "--time", pod["terminationGracePeriodSeconds"], name)
    assert state(name)["ExitCode"] == 0
