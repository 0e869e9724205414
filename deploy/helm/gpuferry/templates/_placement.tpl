{{/*
The nodes on which the daemon runs. It holds every GPU, so it must leave a node while NVIDIA's GPU
Operator changes the driver or MIG there. The operator asks for that through the node's label
nvidia.com/gpu.deploy.client, which is otherwise "true".
*/}}

{{/* The operator waits only for pods with the label in their nodeSelector. */}}
{{- define "gpuferry.nodeSelector" -}}
{{- $selector := deepCopy (.Values.nodeSelector | default dict) }}
{{- if and .Values.gpus.enabled .Values.gpus.operator }}
  {{- $_ := set $selector "nvidia.com/gpu.deploy.client" "true" }}
{{- end }}
{{- toYaml $selector }}
{{- end }}

{{/* Unlike a nodeSelector, this also admits nodes without the label, so it suits any cluster. */}}
{{- define "gpuferry.affinity" -}}
{{- $affinity := deepCopy (.Values.affinity | default dict) }}
{{- if .Values.gpus.enabled }}
  {{- $paused := list "paused-for-driver-upgrade" "paused-for-mig-change" "false" }}
  {{- $rule := dict "key" "nvidia.com/gpu.deploy.client" "operator" "NotIn" "values" $paused }}
  {{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
  {{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" (list dict) $affinity }}
  {{- /* A node needs to match only one term, so each gets the rule. */}}
  {{- range $terms }}
    {{- $_ := set . "matchExpressions" (append (.matchExpressions | default list) $rule) }}
  {{- end }}
  {{- $affinity = merge $affinity (dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" $terms))) }}
{{- end }}
{{- toYaml $affinity }}
{{- end }}
