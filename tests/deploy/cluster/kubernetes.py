"""A real cluster of one node, on loopback. It must be started under `confined`."""

import json
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.deploy.programs import attempt, output

HERE = Path(__file__).parent
PKI, LOGS = Path("/run/pki"), Path("/var/log")
KUBECONFIG = PKI / "kubeconfig"
# The kubelet refuses a loopback address as --node-ip, but takes one from the node's name.
NODE = "127.0.0.1"
API = f"https://{NODE}:6443"
PROGRAMS = {
    "etcd": "--data-dir=/var/lib/etcd --listen-peer-urls=http://127.0.0.1:2380"
    " --listen-client-urls=http://127.0.0.1:2379 --advertise-client-urls=http://127.0.0.1:2379",
    "kube-apiserver": f"--etcd-servers=http://127.0.0.1:2379 --bind-address={NODE}"
    f" --advertise-address={NODE} --endpoint-reconciler-type=none"
    " --service-cluster-ip-range=127.1.0.0/24 --allow-privileged --authorization-mode=RBAC"
    f" --client-ca-file={PKI}/ca.crt --tls-cert-file={PKI}/tls.crt"
    f" --tls-private-key-file={PKI}/tls.key --kubelet-client-certificate={PKI}/tls.crt"
    f" --kubelet-client-key={PKI}/tls.key --service-account-issuer={API}"
    f" --service-account-key-file={PKI}/tls.crt --service-account-signing-key-file={PKI}/tls.key"
    f" --admission-control-config-file={HERE}/admission.yaml",
    "containerd": f"--config={HERE}/containerd.toml",
    "kube-controller-manager": f"--kubeconfig={KUBECONFIG} --secure-port=0 --leader-elect=false"
    " --flex-volume-plugin-dir=/var/lib/volume-plugins",
    "kube-scheduler": f"--kubeconfig={KUBECONFIG} --secure-port=0 --leader-elect=false",
    "kubelet": f"--kubeconfig={KUBECONFIG} --config={HERE}/kubelet.yaml --hostname-override={NODE}",
}


def kubectl(*arguments, **options):
    return output("kubectl", *arguments, **options)


def get(*arguments):
    return json.loads(kubectl("get", *arguments, "--output=json"))


def apply(*documents):
    kubectl("apply", "--filename=-", input="\n".join(map(json.dumps, documents)))


def until(condition, seconds=120):
    """As `eventually`, but it asks less often, and says what the cluster was doing."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, _recent_history()
        time.sleep(0.3)
    return value


def _recent_history():
    logs = output("tail", "--lines=8", *sorted([*LOGS.glob("*.log"), *LOGS.glob("pods/*/*/*.log")]))
    return logs + attempt("kubectl", "events", "--all-namespaces").stdout


def _make_credentials():
    """One certificate for every server and client, the daemon included. It is an administrator."""
    PKI.mkdir()
    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc"
    for arguments in (
        "-subj /CN=ca -addext keyUsage=keyCertSign -keyout ca.key -out ca.crt",
        "-subj /CN=admin/O=system:masters -CA ca.crt -CAkey ca.key -keyout tls.key -out tls.crt"
        f" -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{NODE}",
    ):
        output("openssl", *new.split(), *arguments.split(), cwd=PKI)
    user = {"client-certificate": "tls.crt", "client-key": "tls.key"}
    config = {
        "clusters": [{"name": "it", "cluster": {"server": API, "certificate-authority": "ca.crt"}}],
        "users": [{"name": "it", "user": user}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "current-context": "it",
    }
    KUBECONFIG.write_text(json.dumps(config))


@contextmanager
def running(images):
    """With the images of that archive, so that none is pulled. Clients must use KUBECONFIG."""
    _make_credentials()
    shutil.copytree(HERE / "cni", "/run/cni")
    with ExitStack() as stack:

        def start(*programs):
            for program in programs:
                log = stack.enter_context((LOGS / f"{program}.log").open("w"))
                command = [program, *PROGRAMS[program].split()]
                process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
                stack.callback(process.kill)

        start("etcd", "kube-apiserver", "containerd")
        output("ctr", "--namespace=k8s.io", "images", "import", images)
        until(lambda: attempt("kubectl", "get", "--raw=/readyz").returncode == 0)
        start("kube-controller-manager", "kube-scheduler", "kubelet")
        until(lambda: " Ready " in kubectl("get", "nodes"))
        yield
