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
  # A daemon that finds no GPU exits, and looks again when it is restarted.
  required: true
  # Empty if NVIDIA's runtime is the nodes' default, or if the GPUs come by CDI.
  runtimeClassName: nvidia
  # With NVIDIA's GPU Operator 26.7 or later: run only on its GPU nodes, and have it wait for the
  # daemon to stop before it changes the driver or MIG.
  operator: false

rdma:
  # Grants IPC_LOCK. The NICs come by resources, resourceClaims, podAnnotations or privileged.
  enabled: false
  # A daemon that finds no RDMA port exits, and looks again when it is restarted.
  required: true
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
# For Multus or CDI, for example.
podAnnotations: {}
# Volumes for the pod, and their mounts in the daemon's container.
extraVolumes: []
extraVolumeMounts: []
# The pod's claims, which all go to the daemon, such as [{name: nics, resourceClaimTemplateName: all-nics}].
resourceClaims: []
nodeSelector: {}
affinity: {}
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
# Evicting the daemon stops every client on its node, so consider system-node-critical.
priorityClassName: ""
maxUnavailable: 1
