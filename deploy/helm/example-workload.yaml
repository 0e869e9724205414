# A client with no privileges: it sends bytes to its GPU and back through the node's daemon.
# It runs in the namespace of example-tenant.yaml.
apiVersion: v1
kind: Pod
metadata:
  name: gpuferry-example
  namespace: inference
spec:
  restartPolicy: Never
  runtimeClassName: nvidia
  automountServiceAccountToken: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    # The group of the daemon's sockets.
    supplementalGroups: [7470]
    seccompProfile:
      type: RuntimeDefault
  containers:
    - name: client
      # Any image with the gpuferry package.
      image: registry.example.com/gpuferry:0.2.0
      command:
        - python
        - -c
        - |
          import sys

          import numpy

          import gpuferry

          sent = numpy.random.default_rng().integers(256, size=1 << 24, dtype="uint8")
          back = numpy.zeros_like(sent)
          with gpuferry.connect() as ferry:
              there = ferry.allocate(sent.shape, device=sys.argv[1])
              print(ferry.put(ferry.register(sent), there).wait())
              print(ferry.get(there, ferry.register(back)).wait())
          if not numpy.array_equal(sent, back):
              sys.exit("the bytes differ")
          print("every byte is right")
      args: ["cuda:0"]
      resources:
        limits:
          nvidia.com/gpu: 1
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
      volumeMounts:
        # Connecting needs no write access, and without it a client cannot replace a socket.
        - name: gpuferry
          mountPath: /run/gpuferry
          readOnly: true
  volumes:
    - name: gpuferry
      persistentVolumeClaim:
        claimName: gpuferry
        readOnly: true
