# A RoCE cluster shared by two tenants, with NVIDIA's GPU Operator and the Prometheus Operator.
image:
  repository: registry.example.com/gpuferry
network:
  peers: [10.0.0.0/16]
  tlsSecret: gpuferry-tls
gpus:
  operator: true
rdma:
  enabled: true
  resources:
    rdma/hca_shared_devices_a: 1
tenants:
  inference:
    weight: 3
  training:
    weight: 1
    allocated_bytes: 68719476736
priorityClassName: system-node-critical
monitoring:
  podMonitor: true
  rules: true
  dashboard: true
