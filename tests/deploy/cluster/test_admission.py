"""What the API server makes of the chart and the example workload."""

import json

import pytest

from tests.deploy import chart
from tests.deploy.cluster import release
from tests.deploy.cluster.kubernetes import apply, get, until
from tests.deploy.programs import attempt
from tests.deploy.test_chart import VARIANTS


def admit(pod):
    arguments = "create", "--dry-run=server", "--filename=-"
    return attempt("kubectl", *arguments, input=json.dumps(pod))


def as_pod(spec):
    metadata = {"name": "trial", "namespace": release.NAMESPACE}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


@pytest.mark.parametrize("name", VARIANTS)
def test_the_daemon_is_admitted_at_privileged_and_no_lower(name):
    pod = as_pod(chart.pod(chart.render(VARIANTS[name])))
    # Admission learns of a namespace's label a moment after it is set.
    until(lambda: admit(pod).stderr == "")
    release.enforce("baseline")
    until(lambda: 'violates PodSecurity "baseline:latest"' in admit(pod).stderr)


def test_the_workload_is_admitted_at_restricted_but_only_with_its_claim():
    pod = chart.example("workload")
    assert admit(pod).stderr == ""
    pod["spec"]["volumes"] = [{"name": "gpuferry", "hostPath": {"path": "/run/gpuferry"}}]
    assert 'violates PodSecurity "restricted:latest"' in admit(pod).stderr


def test_a_resource_claim_is_made_for_the_daemon():
    request = {"name": "all", "exactly": {"deviceClassName": "nics", "allocationMode": "All"}}
    apply(
        {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaimTemplate",
            "metadata": {"name": "all-nics", "namespace": release.NAMESPACE},
            "spec": {"spec": {"devices": {"requests": [request]}}},
        }
    )
    claims = [{"name": "nics", "resourceClaimTemplateName": "all-nics"}]
    release.helm("install", release.example_values(rdma={"enabled": True}, resourceClaims=claims))
    (claim,) = until(lambda: get("-n", release.NAMESPACE, "resourceclaims")["items"])
    (pod,) = release.pods()
    assert claim["metadata"]["ownerReferences"][0]["uid"] == pod["metadata"]["uid"]
    assert pod["spec"]["containers"][0]["resources"]["claims"] == [{"name": "nics"}]
