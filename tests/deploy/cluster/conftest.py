import os

import pytest

from tests.deploy import chart
from tests.deploy.cluster import kubernetes, release
from tests.deploy.cluster.kubernetes import NODE, PKI, apply, get, kubectl, until
from tests.deploy.programs import DEPLOY, attempt, lacking


def _monitoring_kind(kind):
    """The Prometheus Operator's, with no schema. `test_chart.py` checks their fields."""
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def _do_as_the_operators():
    """Leave the objects that NVIDIA's and Prometheus' operators and the device plugins would."""
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
    apply({**runtime, "metadata": {"name": "nvidia"}})
    apply(*map(_monitoring_kind, ("PodMonitor", "PrometheusRule")))
    devices = '{"status": {"capacity": {"nvidia.com/gpu": 1, "rdma/hca_shared_devices_a": 1}}}'
    kubectl("patch", "node", NODE, "--subresource=status", "--patch", devices)


@pytest.fixture(scope="package")
def cluster():
    if not os.environ.get("CONFINED"):
        lacking("a kubelet must be confined: run `make test-cluster`")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(kubernetes.KUBECONFIG))
        patch.setenv("HOME", os.environ["TMPDIR"])
        with kubernetes.running(os.environ["TEST_IMAGES"]):
            _do_as_the_operators()
            kubectl("create", "namespace", release.NAMESPACE)
            files = (f"--from-file={PKI / name}" for name in ("tls.crt", "tls.key", "ca.crt"))
            kubectl("-n", release.NAMESPACE, "create", "secret", "generic", "gpuferry-tls", *files)
            kubectl("apply", "--filename", DEPLOY / "helm/example-tenant.yaml")
            tenant = chart.example("workload")["metadata"]["namespace"]
            until(lambda: get("-n", tenant, "serviceaccounts")["items"])
            yield


@pytest.fixture(autouse=True)
def namespace(cluster):
    """As the manual sets it up, on one of the GPU Operator's nodes. It is left with no release."""
    release.enforce("privileged")
    release.label_node("true")
    yield
    attempt("helm", "uninstall", release.NAME, "-n", release.NAMESPACE)
    until(lambda: not release.pods())
