"""The chart's release in the cluster, and the example workload beside it."""

import json
import os
import shutil

from tests.deploy import chart
from tests.deploy.cluster.kubernetes import NODE, apply, get, kubectl, until
from tests.deploy.programs import DEPLOY, output

NAME = NAMESPACE = "gpuferry"
IMAGE = os.environ.get("TEST_IMAGE")


def enforce(level):
    label = f"pod-security.kubernetes.io/enforce={level}"
    kubectl("label", "--overwrite", "namespace", NAMESPACE, label)


def label_node(value):
    """Set the label for the GPU Operator's clients, or with None remove it."""
    change = "-" if value is None else f"={value}"
    kubectl("label", "--overwrite", "node", NODE, f"nvidia.com/gpu.deploy.client{change}")


def example_values(**changes):
    """The example's, on loopback, for a node with no NIC."""
    values = chart.example("values")
    values["image"] = {"repository": IMAGE, "tag": "latest", "pullPolicy": "Never"}
    values["network"] |= {"peers": ["127.0.0.0/8"], "listenHost": NODE}
    values["rdma"]["required"] = False
    return values | changes


def with_driver(folder):
    """Values that give the daemon a GPU once `load_driver` has filled this folder."""
    folder.chmod(0o755)
    return {
        "extraVolumes": [{"name": "driver", "hostPath": {"path": str(folder)}}],
        "extraVolumeMounts": [{"name": "driver", "mountPath": "/driver", "readOnly": True}],
        "env": [
            {"name": "PYTHONPATH", "value": "/driver"},
            {"name": "STANDIN_MEMORY", "value": "/tmp"},
        ],
    }


def load_driver(folder):
    shutil.copytree(DEPLOY.parent / "tests/support/standin", folder / "tests/support/standin")
    (folder / "sitecustomize.py").write_text("from tests.support import standin; standin.install()")
    output("chmod", "--recursive", "a+rX", folder)


def helm(verb, values, *flags, source=chart.CHART):
    arguments = verb, NAME, source, "-n", NAMESPACE, "--values=-", *flags
    output("helm", *arguments, input=json.dumps(values))


def pods():
    return get("-n", NAMESPACE, "pods")["items"]


def failed_daemon():
    """Wait until a daemon fails. Returns its pod, and how it ended."""

    def found():
        for pod in pods():
            for status in pod["status"].get("containerStatuses", []):
                ended = (status["lastState"] | status["state"]).get("terminated", {})
                if ended.get("exitCode"):
                    return pod, ended
        return None

    return until(found)


def ready_daemon():
    """Wait until the latest revision has rolled out. Returns its pod."""
    asking = "-n", NAMESPACE, "rollout", "status", f"daemonset/{NAME}", "--watch=false"
    until(lambda: "successfully rolled out" in kubectl(*asking))
    (pod,) = (it for it in pods() if "deletionTimestamp" not in it["metadata"])
    return pod


def start_workload(program=None):
    """The example, or another program in its pod. It has no driver, so it uses host memory."""
    pod = chart.example("workload")
    (container,) = pod["spec"]["containers"]
    container |= {"image": IMAGE, "imagePullPolicy": "Never", "args": ["cpu"]}
    container["command"][-1] = program or container["command"][-1]
    apply(pod)
    return "-n", pod["metadata"]["namespace"], f"pod/{pod['metadata']['name']}"


def finish_workload(pod):
    """What it printed."""
    until(lambda: get(*pod)["status"]["phase"] in ("Succeeded", "Failed"))
    phase, printed = get(*pod)["status"]["phase"], kubectl("logs", *pod)
    kubectl("delete", *pod)
    assert phase == "Succeeded", printed
    return printed
