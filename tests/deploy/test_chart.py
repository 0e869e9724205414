"""The Helm chart and the example workload, against Kubernetes' schemas and the daemon's own."""

import json
import os
import subprocess
import sys
import tomllib
from unittest import mock

import pytest

from gpuferryd.config import loading
from gpuferryd.config.settings import split_address
from tests.deploy import chart
from tests.deploy.programs import DEPLOY, module, output

OLDEST, NEWEST = "1.27", "1.37"
OPEN = {"peers": ["10.0.0.0/16", "fd00::/64"], "insecure": True}
VARIANTS = {
    "defaults": {},
    "pod network": {
        "image": {"repository": "gpuferry", "tag": "1.0", "pullSecrets": ["pull"]},
        "network": {**OPEN, "hostNetwork": False, "advertiseHost": "$(NODE_NAME).example.com"},
        "gpus": {"enabled": False},
        "env": [{"name": "TZ", "value": "UTC"}],
        "nodeSelector": {"pool": "gpu"},
        "priorityClassName": "system-node-critical",
        "maxUnavailable": "10%",
    },
    "privileged": {"network": OPEN, "rdma": {"enabled": True}, "privileged": True},
    "Multus and CDI": {
        "network": {**OPEN, "hostNetwork": False},
        "gpus": {"runtimeClassName": ""},
        "rdma": {"enabled": True},
        "podAnnotations": {
            "k8s.v1.cni.cncf.io/networks": '[{"name": "rail-0"}, {"name": "rail-1"}]',
            "nvidia.cdi.k8s.io/container.gpuferryd": "management.nvidia.com/gpu=all",
        },
        "extraVolumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
        "extraVolumeMounts": [{"name": "models", "mountPath": "/models"}],
    },
    "odd tenants": {"tenants": {"a_b": {}, "7": {"clients": 0}, "default": {"weight": 0.5}}},
}


def validate(document):
    if not document["apiVersion"].startswith("monitoring.coreos.com/"):
        for version in OLDEST, NEWEST:
            module("kubernetes_validate").validate(document, version, strict=True)
        return
    model = getattr(module("cloudcoil.models.prometheus_operator.v1"), document["kind"])
    # The models drop the fields that they do not know.
    kept = model.model_validate(document).model_dump(mode="json", by_alias=True, exclude_unset=True)
    assert kept == document


def daemon_settings(objects, folder):
    """What the daemon makes of its pod's command line, variables and file."""
    container = chart.pod(objects)["containers"][0]
    text = chart.find(objects, "ConfigMap")["data"]["gpuferry.toml"]
    (folder / "gpuferry.toml").write_text(text.replace("/etc/gpuferry-tls", str(folder)))
    for name in "tls.crt", "tls.key", "ca.crt":
        (folder / name).touch()
    words = [word.replace("/etc/gpuferry", str(folder)) for word in chart.command(container)]
    with mock.patch.dict(os.environ, chart.environment(container)):
        return loading.load(words[words.index("gpuferryd") + 1 :])


@pytest.mark.parametrize("name", [*VARIANTS, "example"])
def test_kubernetes_and_the_daemon_accept_it(name, tmp_path):
    objects = chart.render(VARIANTS[name] if name in VARIANTS else chart.example("values"))
    for document in objects:
        validate(document)
    settings, pod = daemon_settings(objects, tmp_path), chart.pod(objects)
    (container,), (init,) = pod["containers"], pod["initContainers"]
    directories = {str(it.run_dir) for it in (settings, *settings.tenants.values()) if it.run_dir}
    assert {it["hostPath"]["path"] for it in pod["volumes"] if "hostPath" in it} == directories
    assert set(init["command"][2:]) == directories
    assert container["ports"][0]["containerPort"] == split_address(settings.metrics)[1]
    assert "nvidia.com/gpu" not in json.dumps(container["resources"])


def test_a_misspelt_field_would_be_noticed():
    objects = chart.render(chart.example("values"))
    chart.pod(objects)["hostNetwrok"] = True
    with pytest.raises(module("kubernetes_validate").ValidationError, match="hostNetwrok"):
        validate(chart.find(objects, "DaemonSet"))
    chart.find(objects, "PodMonitor")["spec"]["jobLable"] = "job"
    with pytest.raises(AssertionError):
        validate(chart.find(objects, "PodMonitor"))


def test_values_reach_the_daemon(tmp_path):
    extra = {"client_mapped_bytes": 5 << 40, "socket_mode": "666", "gpudirect_send": False}
    objects = chart.render({**chart.example("values"), "drainSeconds": 120, "settings": extra})
    settings, pod = daemon_settings(objects, tmp_path), chart.pod(objects)
    assert settings.model_dump(include=set(extra)) == extra
    assert settings.tenants["inference"].weight == 3
    assert settings.tenants["training"].allocated_bytes == 64 << 30
    assert split_address(settings.advertise) == ("127.0.0.1", 7470)
    assert pod["terminationGracePeriodSeconds"] > settings.drain_timeout == 120
    assert pod["hostNetwork"]
    assert pod["containers"][0]["resources"]["limits"] == {"rdma/hca_shared_devices_a": 1}


def test_annotations_reach_the_pod_beside_the_chart_s_own():
    values = VARIANTS["Multus and CDI"]
    template = chart.find(chart.render(values), "DaemonSet")["spec"]["template"]
    annotations = template["metadata"]["annotations"]
    assert annotations.items() > values["podAnnotations"].items()
    assert "checksum/config" in annotations


@pytest.mark.parametrize(
    ("values", "required"),
    [
        ({}, {"require_gpus"}),
        ({"gpus": {"enabled": False}}, set()),
        ({"gpus": {"required": False}}, set()),
        (VARIANTS["privileged"], {"require_gpus", "require_rdma"}),
        (
            {**VARIANTS["privileged"], "rdma": {"enabled": True, "required": False}},
            {"require_gpus"},
        ),
    ],
)
def test_what_is_enabled_is_required_and_nothing_else_is_named(values, required):
    settings = tomllib.loads(chart.find(chart.render(values), "ConfigMap")["data"]["gpuferry.toml"])
    named = {name: value for name, value in settings.items() if name.startswith("require_")}
    assert named == dict.fromkeys(required, True)


def test_the_gpu_operator_s_label_joins_the_user_s_own_placement():
    pool = {"key": "pool", "operator": "Exists"}
    name = {"key": "metadata.name", "operator": "In", "values": ["a"]}
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    terms = [{"matchExpressions": [pool]}, {"matchFields": [name]}]
    affinity = {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}, "podAffinity": {}}
    values = {"affinity": affinity, "nodeSelector": {"zone": "a"}}
    hosts = chart.pod(chart.render({**values, "gpus": {"enabled": False, "operator": True}}))
    assert hosts.items() > values.items()

    pod = chart.pod(chart.render({**values, "gpus": {"operator": True}}))
    assert pod["nodeSelector"] == {"zone": "a", "nvidia.com/gpu.deploy.client": "true"}
    rule = {"key": "nvidia.com/gpu.deploy.client", "operator": "NotIn", "values": mock.ANY}
    terms[:] = {"matchExpressions": [pool, rule]}, {**terms[1], "matchExpressions": [rule]}
    assert pod["affinity"] == affinity


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": {}}, "image.repository"),
        ({"netwrok": {}}, "netwrok"),
        ({"network": {"peers": ["10.0.0.0/8"]}}, "network.tlsSecret"),
        ({"network": OPEN, "rdma": {"enabled": True}}, "rdma.resources"),
        ({"rdma": {"enabled": True}, "privileged": True}, "network.peers"),
        ({"settings": {"drain_timeout": 60}}, "drainSeconds"),
        ({"settings": {"require_gpus": False}}, "gpus.required"),
        ({"podAnnotations": {"a": 1}}, "podAnnotations"),
        ({"extraVolumeMounts": [{"name": "a"}]}, "mountPath"),
        ({"tenants": {"../up": {}}}, "../up"),
        ({"tenants": {"a": {"run_dir": "/a"}}}, "tenantsDir"),
    ],
)
def test_values_that_cannot_work_are_refused(values, message):
    done = chart.template(values)
    assert done.returncode
    assert message in done.stderr


def test_a_packaged_chart_carries_the_dashboard_and_the_rules(tmp_path):
    values = "--values", DEPLOY / "helm/example-values.yaml"
    output("helm", "lint", "--strict", chart.CHART, *values)
    output("helm", "package", chart.CHART, "--destination", tmp_path)
    objects = chart.documents(output("helm", "template", "fleet", *tmp_path.iterdir(), *values))
    dashboard = chart.find(objects, "ConfigMap", "fleet-gpuferry-dashboard")["data"]
    source = DEPLOY / "monitoring"
    assert json.loads(dashboard["gpuferry.json"]) == json.loads(
        (source / "dashboard.json").read_text()
    )
    (rules,) = chart.documents((source / "rules.yaml").read_text())
    assert chart.find(objects, "PrometheusRule")["spec"] == rules


def test_the_example_workload_is_valid_and_its_program_works(daemon):
    workload = chart.example("workload")
    for document in workload, *chart.examples("tenant"):
        validate(document)
    container = workload["spec"]["containers"][0]
    program = "from tests.support import standin; standin.install()\n" + container["command"][-1]
    printed = subprocess.check_output(
        [sys.executable, "-c", program, *container["args"]],
        env={**os.environ, "GPUFERRY_RUN_DIR": daemon.run_dir},
        text=True,
    )
    assert printed.endswith("every byte is right\n")
