# What holds a pod's namespaces. Kubernetes' own image for that would have to be pulled.
FROM localhost/gpuferry
CMD ["sleep", "infinity"]
