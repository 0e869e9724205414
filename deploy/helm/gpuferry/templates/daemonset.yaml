{{- $network := .Values.network }}
{{- $rdma := .Values.rdma }}
{{- if and $rdma.enabled (not (or $rdma.resources .Values.resourceClaims .Values.podAnnotations .Values.privileged)) }}
  {{- fail "rdma.enabled needs rdma.resources, resourceClaims, podAnnotations or privileged: a mounted /dev/infiniband cannot be opened" }}
{{- end }}
{{- if and $rdma.enabled (not $network.peers) }}
  {{- fail "rdma.enabled needs network.peers" }}
{{- end }}
{{- $repository := required "image.repository must name the image that you built" .Values.image.repository }}
{{- $image := printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- $directories := list .Values.runDir }}
{{- range $name, $_ := omit .Values.tenants "default" }}
  {{- $directories = append $directories (printf "%s/%s" $.Values.tenantsDir $name) }}
{{- end }}
{{- $hostNetwork := and (not (empty $network.peers)) $network.hostNetwork -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpuferry.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpuferry.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # Two daemons cannot share a socket directory.
      maxSurge: 0
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- include "gpuferry.labels" . | nindent 8 }}
      annotations:
        {{- $checksum := include (print .Template.BasePath "/config.yaml") . | sha256sum }}
        {{- $annotations := dict "checksum/config" $checksum "kubectl.kubernetes.io/default-container" "gpuferryd" }}
        {{- merge $annotations (.Values.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      # A Service named gpuferry would add variables such as GPUFERRY_PORT, which are no settings.
      enableServiceLinks: false
      # After the drain, releasing memory and closing sockets takes time too.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 15 }}
      {{- if $hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- if and .Values.gpus.enabled .Values.gpus.runtimeClassName }}
      runtimeClassName: {{ .Values.gpus.runtimeClassName }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- with include "gpuferry.nodeSelector" . | fromYaml }}
      {{- dict "nodeSelector" . | toYaml | nindent 6 }}
      {{- end }}
      {{- with include "gpuferry.affinity" . | fromYaml }}
      {{- dict "affinity" . | toYaml | nindent 6 }}
      {{- end }}
      {{- range $key := list "tolerations" "priorityClassName" "resourceClaims" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 7470
        runAsGroup: 7470
        fsGroup: 7470
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        # The kubelet makes host paths as root, and fsGroup does not apply to them.
        - name: own-directories
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: {{ concat (list "chown" "7470:7470") $directories | toJson }}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [CHOWN]
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            {{- range $index, $path := $directories }}
            - name: sockets-{{ $index }}
              mountPath: {{ quote $path }}
            {{- end }}
      containers:
        - name: gpuferryd
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [{{ if $rdma.enabled }}with-ipc-lock, {{ end }}gpuferryd]
          # The brackets are for IPv6, and harmless otherwise.
          args:
            - --config=/etc/gpuferry/gpuferry.toml
            - --metrics=[$(POD_IP)]:{{ .Values.monitoring.port }}
            {{- if $network.peers }}
            - --listen=[{{ $network.listenHost }}]:{{ $network.port }}
            - --advertise=[{{ $network.advertiseHost }}]:{{ $network.port }}
            {{- end }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # For the gpuferry command under kubectl exec.
            - name: GPUFERRY_RUN_DIR
              value: {{ quote .Values.runDir }}
            {{- if .Values.gpus.enabled }}
            # Asking for nvidia.com/gpu instead would take the GPUs from the workloads.
            - name: NVIDIA_VISIBLE_DEVICES
              value: all
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: metrics
              containerPort: {{ .Values.monitoring.port }}
            {{- if $network.peers }}
            - name: peers
              containerPort: {{ $network.port }}
              hostPort: {{ $network.port }}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          # A restart ends every client on the node, so a busy loop gets a minute.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            privileged: {{ .Values.privileged }}
            # with-ipc-lock gains its capability from a file, which counts as escalation.
            allowPrivilegeEscalation: {{ or $rdma.enabled .Values.privileged }}
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              {{- if $rdma.enabled }}
              add: [IPC_LOCK]
              {{- end }}
          {{- $resources := deepCopy .Values.resources }}
          {{- if and $rdma.enabled $rdma.resources }}
          {{- $resources = merge $resources (dict "limits" $rdma.resources) }}
          {{- end }}
          {{- range .Values.resourceClaims }}
          {{- $_ := set $resources "claims" (append ($resources.claims | default list) (dict "name" .name)) }}
          {{- end }}
          resources:
            {{- toYaml $resources | nindent 12 }}
          volumeMounts:
            {{- range $index, $path := $directories }}
            - name: sockets-{{ $index }}
              mountPath: {{ quote $path }}
            {{- end }}
            - name: config
              mountPath: /etc/gpuferry
              readOnly: true
            {{- if $network.tlsSecret }}
            # Whole, since a subPath would not follow a renewal.
            - name: tls
              mountPath: /etc/gpuferry-tls
              readOnly: true
            {{- end }}
            - name: tmp
              mountPath: /tmp
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- range $index, $path := $directories }}
        - name: sockets-{{ $index }}
          hostPath:
            path: {{ quote $path }}
            type: DirectoryOrCreate
        {{- end }}
        - name: config
          configMap:
            name: {{ include "gpuferry.name" . }}
        {{- with $network.tlsSecret }}
        - name: tls
          secret:
            secretName: {{ quote . }}
            defaultMode: 0440
        {{- end }}
        - name: tmp
          emptyDir: {}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
