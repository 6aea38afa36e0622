{{- with .Values.dashboard }}
{{- if .enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gradwire.name" $ }}-dashboard
  namespace: {{ .namespace | default $.Release.Namespace | quote }}
  labels: {{- include "gradwire.labels" (list $ "monitoring" .labels) | nindent 4 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  gradwire.json: {{ $.Files.Get "files/dashboard.json" | required "the chart lacks files/dashboard.json" | quote }}
{{- end }}
{{- end }}
