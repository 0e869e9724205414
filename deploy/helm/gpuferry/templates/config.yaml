{{- $network := .Values.network }}
{{- $owned := dict "run_dir" "runDir" "tenants" "tenants" "drain_timeout" "drainSeconds" "metrics" "monitoring.port" "listen" "network.listenHost" "advertise" "network.advertiseHost" "peers" "network.peers" "insecure" "network.insecure" "tls_cert" "network.tlsSecret" "tls_key" "network.tlsSecret" "tls_ca" "network.tlsSecret" "require_gpus" "gpus.required" "require_rdma" "rdma.required" }}
{{- range $setting, $value := $owned }}
  {{- if hasKey $.Values.settings $setting }}
    {{- fail (printf "settings.%s is the chart's to set: use %s" $setting $value) }}
  {{- end }}
{{- end }}
{{- if and $network.peers (not (or $network.tlsSecret $network.insecure)) }}
  {{- fail "network.peers needs network.tlsSecret, or network.insecure" }}
{{- end }}

{{- $config := dict "run_dir" .Values.runDir "drain_timeout" .Values.drainSeconds "peers" $network.peers "insecure" $network.insecure }}
{{- if $network.tlsSecret }}
  {{- $config = merge $config (dict "tls_cert" "/etc/gpuferry-tls/tls.crt" "tls_key" "/etc/gpuferry-tls/tls.key" "tls_ca" "/etc/gpuferry-tls/ca.crt") }}
{{- end }}
{{- /* Left out when false, since an older image refuses a setting that it does not know. */}}
{{- range $setting, $devices := dict "require_gpus" .Values.gpus "require_rdma" .Values.rdma }}
  {{- if and $devices.enabled $devices.required }}
    {{- $_ := set $config $setting true }}
  {{- end }}
{{- end }}
{{- $tenants := dict }}
{{- range $name, $tenant := .Values.tenants }}
  {{- if hasKey $tenant "run_dir" }}
    {{- fail (printf "tenants.%s.run_dir is the chart's to set: use tenantsDir" $name) }}
  {{- end }}
  {{- $place := ternary (dict) (dict "run_dir" (printf "%s/%s" $.Values.tenantsDir $name)) (eq $name "default") }}
  {{- $_ := set $tenants $name (merge $place $tenant) }}
{{- end }}
{{- if $tenants }}
  {{- $_ := set $config "tenants" $tenants }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpuferry.metadata" . | nindent 2 }}
data:
  gpuferry.toml: |
    {{- merge $config .Values.settings | toToml | trim | nindent 4 }}
