{{/* It always holds "gpuferry", by which the alert rules find the scrape job. */}}
{{- define "gpuferry.name" -}}
{{- if contains "gpuferry" .Release.Name }}{{ .Release.Name }}{{ else }}{{ .Release.Name }}-gpuferry{{ end }}
{{- end }}

{{- define "gpuferry.selector" -}}
app.kubernetes.io/name: gpuferry
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpuferry.labels" -}}
{{ include "gpuferry.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "gpuferry.metadata" -}}
name: {{ include "gpuferry.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "gpuferry.labels" . | nindent 2 }}
{{- end }}
