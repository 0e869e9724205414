# A tenant's namespace, at the strictest Pod Security level. That forbids hostPath in a pod, so an
# administrator hands over the tenant's socket directory as a volume. It exists on every node.
apiVersion: v1
kind: Namespace
metadata:
  name: inference
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: gpuferry-inference
spec:
  hostPath:
    # This chooses the tenant. With no tenants, it is /run/gpuferry.
    path: /run/gpuferry-tenants/inference
    type: Directory
  # Otherwise a claim in any namespace could take it, and pass for the tenant.
  claimRef: {namespace: inference, name: gpuferry}
  accessModes: [ReadOnlyMany]
  capacity: {storage: 1Mi}
  persistentVolumeReclaimPolicy: Retain
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gpuferry
  namespace: inference
spec:
  volumeName: gpuferry-inference
  storageClassName: ""
  accessModes: [ReadOnlyMany]
  resources:
    requests: {storage: 1Mi}
