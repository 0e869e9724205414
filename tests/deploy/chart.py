"""Render the chart, and do with its pod what a kubelet would."""

import json
import re

from tests.deploy.programs import DEPLOY, attempt, module

CHART = DEPLOY / "helm/gpuferry"
_FIELDS = {"status.podIP": "127.0.0.1", "status.hostIP": "127.0.0.1", "spec.nodeName": "localhost"}


def documents(text):
    return [document for document in module("yaml").safe_load_all(text) if document]


def examples(name):
    return documents((DEPLOY / f"helm/example-{name}.yaml").read_text())


def example(name):
    return examples(name)[0]


def template(values):
    values = {"image": {"repository": "gpuferry"}, **values}
    return attempt("helm", "template", "fleet", CHART, "--values", "-", input=json.dumps(values))


def render(values):
    done = template(values)
    assert done.returncode == 0, done.stderr
    return documents(done.stdout)


def find(objects, kind, name="fleet-gpuferry"):
    (found,) = [it for it in objects if (it["kind"], it["metadata"]["name"]) == (kind, name)]
    return found


def pod(objects):
    return find(objects, "DaemonSet")["spec"]["template"]["spec"]


def environment(container):
    return {
        it["name"]: it.get("value") or _FIELDS[it["valueFrom"]["fieldRef"]["fieldPath"]]
        for it in container.get("env", [])
    }


def command(container):
    known = environment(container)
    words = container["command"] + container.get("args", [])
    return [re.sub(r"\$\((\w+)\)", lambda match: known[match[1]], word) for word in words]
