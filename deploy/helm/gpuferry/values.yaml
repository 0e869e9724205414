image:
  # Required: where you pushed the image that the Dockerfile builds.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# On each node, the default tenant's socket directory. Its clients see every tenant's status.
runDir: /run/gpuferry
# Each tenant's socket directory is tenantsDir/NAME.
tenantsDir: /run/gpuferry-tenants
# NAME: its weight and budgets, as in the daemon's [tenants.NAME], without run_dir.
tenants: {}

# Any other daemon settings, by their names in docs/settings.md, such as
# {staging_bytes: 512Mi, peer_timeout: 30s, socket_mode: 660}.
settings: {}
# Seconds that transfers get to finish. The pod's grace period follows from it.
drainSeconds: 10

network:
  # The networks of the nodes' advertised addresses. With none, transfers stay within a node.
  peers: []
  port: 7470
  listenHost: 0.0.0.0
  # What the certificate must name. $(NODE_IP) and $(NODE_NAME) are replaced on each node.
  advertiseHost: $(NODE_IP)
  # A Secret with tls.crt, tls.key and ca.crt.
  tlsSecret: ""
  # Go without one: tokens and bytes travel in the clear, and anyone may connect.
  insecure: false
  # RoCE needs the node's own interfaces. Without this, the port is a hostPort.
  hostNetwork: true

gpus:
  # The daemon sees all NVIDIA GPUs and reserves none. Off, it serves host memory only.
  enabled: true
  # Empty if NVIDIA's runtime is the nodes' default.
  runtimeClassName: nvidia

rdma:
  # Grants IPC_LOCK, and needs either resources or privileged.
  enabled: false
  # From a device plugin that shares NICs, such as {rdma/hca_shared_devices_a: 1}.
  resources: {}

# Opens all of a node's devices, for clusters with no RDMA device plugin, or whose NVIDIA runtime
# ignores NVIDIA_VISIBLE_DEVICES in unprivileged containers. The daemon is still not root.
privileged: false

monitoring:
  port: 9464
  # These two need the Prometheus Operator.
  podMonitor: false
  rules: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # Put on all three, for your Prometheus' selectors.
  labels: {}

# No limits: a CPU quota stalls transfers, and memory allocated for clients counts as the daemon's.
resources:
  requests:
    cpu: "1"
    memory: 1Gi
env: []
nodeSelector: {}
affinity: {}
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
priorityClassName: ""
maxUnavailable: 1
