{{- if .Values.disruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "gradwire.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gradwire.labels" (list . "shard") | nindent 4 }}
spec:
  maxUnavailable: {{ int .Values.disruptionBudget.maxUnavailable }}
  {{- /* A shard that cannot start must not hold its node. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "gradwire.selector" (list . "shard") | nindent 6 }}
{{- end }}
