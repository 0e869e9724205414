"""The DaemonSet and its clients under a real kubelet, with the stand-in for NVIDIA's driver."""

import os
import re
from pathlib import Path

from tests.deploy.cluster import release
from tests.deploy.cluster.kubernetes import get, kubectl, until
from tests.deploy.cluster.release import NAME, NAMESPACE
from tests.deploy.programs import output
from tests.deploy.test_image import IPC_LOCK

OUTLIVE_THE_DAEMON = """
import time, gpuferry, numpy
with gpuferry.connect(reconnect=60) as ferry:
    memory = numpy.array([[1, 2], [0, 0]])
    region = ferry.register(memory)
    print("connected", flush=True)
    while ferry.status().tenants[0].weight != 5:
        time.sleep(0.1)
    ferry.put(region[0], region[1]).wait()
    print(memory.tolist())
"""


def in_daemon(*command):
    return kubectl("-n", NAMESPACE, "exec", f"daemonset/{NAME}", "--", *command)


def test_it_is_installed_upgraded_under_a_client_and_removed(tmp_path):
    release.load_driver(tmp_path)
    values = release.example_values(**release.with_driver(tmp_path))
    release.helm("install", values)
    first = release.ready_daemon()
    assert first["spec"]["priority"] > 2_000_000_000
    process = in_daemon("cat", "/proc/1/status")
    assert "Uid:\t7470" in process
    assert int(re.search(r"CapEff:\t(\w+)", process)[1], 16) == IPC_LOCK
    example = release.start_workload()
    assert release.finish_workload(example).endswith("every byte is right\n")

    client = release.start_workload(OUTLIVE_THE_DAEMON)
    until(lambda: get(*client)["status"]["phase"] != "Pending" and kubectl("logs", *client))
    values["tenants"]["inference"]["weight"] = 5
    release.helm("upgrade", values)
    assert release.ready_daemon()["metadata"]["uid"] != first["metadata"]["uid"]
    assert release.finish_workload(client).endswith("[[1, 2], [1, 2]]\n")

    output("helm", "uninstall", NAME, "-n", NAMESPACE)
    kinds = "all,configmaps,podmonitors,prometheusrules"
    ours = f"--selector=app.kubernetes.io/instance={NAME}"
    until(lambda: not get("-n", NAMESPACE, kinds, ours)["items"])
    assert not list(Path("/run").glob("gpuferry*/**/*.sock"))


def test_the_last_release_s_chart_is_upgraded_with_its_own_values():
    values = release.example_values()
    del values["gpus"], values["rdma"]["required"]
    release.helm("install", values, source=os.environ["RELEASE_CHART"])
    first = release.ready_daemon()
    # This takes the old chart's defaults too, so the new chart finds its own values missing.
    release.helm("upgrade", {}, "--reuse-values")
    assert release.ready_daemon()["metadata"]["uid"] != first["metadata"]["uid"]
    example = release.start_workload()
    assert release.finish_workload(example).endswith("every byte is right\n")

    # With the new defaults, the NIC that those values ask for has to be there.
    release.helm("upgrade", {**values, "gpus": {"enabled": False}})
    _, ended = release.failed_daemon()
    assert ended["exitCode"] == 1
    assert "require_rdma is set: this machine has no RDMA device" in ended["message"]


def test_a_daemon_with_no_gpu_is_restarted_until_the_driver_is_there(tmp_path):
    release.helm("install", release.example_values(**release.with_driver(tmp_path)))
    pod, ended = release.failed_daemon()
    release.load_driver(tmp_path)
    assert "require_gpus is set: no usable NVIDIA GPU" in ended["message"]
    assert release.ready_daemon()["metadata"]["uid"] == pod["metadata"]["uid"]


def test_it_leaves_a_node_when_the_gpu_operator_asks():
    def follow(label, *, runs):
        release.label_node(label)
        until(lambda: bool(release.pods()) == runs)
        if runs:
            until(lambda: get("-n", NAMESPACE, "daemonset", NAME)["status"]["numberReady"])

    release.helm("install", release.example_values(gpus={"required": False}))
    follow(None, runs=True)
    follow("paused-for-driver-upgrade", runs=False)
    follow("true", runs=True)
    follow("paused-for-mig-change", runs=False)

    release.helm("upgrade", release.example_values(gpus={"required": False, "operator": True}))
    follow("true", runs=True)
    # This is what the operator looks for, to know which pods to wait for.
    assert "nvidia.com/gpu.deploy.client" in release.pods()[0]["spec"]["nodeSelector"]
    follow("paused-for-driver-upgrade", runs=False)
