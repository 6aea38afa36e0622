{{- $external := .Values.external }}
{{- if $external.enabled }}
{{- if not $external.sourceRanges }}
{{- fail "external.sourceRanges must list the CIDR ranges of the workers. 0.0.0.0/0 admits everyone" }}
{{- else if and (eq $external.type "NodePort") (not $external.host) }}
{{- fail "external.host must be a name or address by which the workers reach a node" }}
{{- end }}
{{- $name := include "gradwire.name" . }}
{{- range $shard := until (int .Values.shards) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-external-{{ $shard }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "gradwire.labels" (list $ "external") | nindent 4 }}
  {{- with $external.annotations }}
  annotations:
    {{- range $key, $value := . }}
    {{ quote $key }}: {{ replace "{shard}" (toString $shard) $value | quote }}
    {{- end }}
  {{- end }}
spec:
  type: {{ $external.type }}
  {{- if eq $external.type "LoadBalancer" }}
  {{- /* Keeps the worker's address, for the NetworkPolicy. */}}
  externalTrafficPolicy: Local
  loadBalancerSourceRanges: {{- toYaml $external.sourceRanges | nindent 4 }}
  {{- else }}
  {{- /* Any node will do, wherever the shard moves. */}}
  externalTrafficPolicy: Cluster
  {{- end }}
  selector:
    {{- include "gradwire.selector" (list $ "shard") | nindent 4 }}
    statefulset.kubernetes.io/pod-name: {{ $name }}-{{ $shard }}
  ports:
    - name: workers
      port: {{ include "gradwire.port" $ }}
      targetPort: workers
      appProtocol: tcp
      {{- if eq $external.type "NodePort" }}
      nodePort: {{ add (int $external.firstNodePort) $shard }}
      {{- end }}
{{- end }}
{{- end }}
