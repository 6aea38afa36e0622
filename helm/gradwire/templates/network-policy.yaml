{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "gradwire.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gradwire.labels" (list . "shard") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "gradwire.selector" (list . "shard") | nindent 6 }}
  policyTypes:
    - Ingress
    {{- if not .Values.networkPolicy.allowEgress }}
    - Egress
    {{- end }}
  {{- if not .Values.networkPolicy.allowEgress }}
  {{- /* For `kubectl exec POD -- gradwire status`, which asks every shard by its name. */}}
  egress:
    - ports:
        - port: {{ include "gradwire.port" . }}
      to:
        - podSelector:
            matchLabels: {{- include "gradwire.selector" (list . "shard") | nindent 14 }}
    {{- /* To any address, since a resolver on the node is no pod. */}}
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    {{- /* OpenShift's resolvers listen here, behind their Service's port 53. */}}
    - ports:
        - {port: 5353, protocol: UDP}
        - {port: 5353, protocol: TCP}
      to:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: openshift-dns
  {{- end }}
  ingress:
    - ports:
        - port: {{ include "gradwire.port" . }}
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: gradwire
              app.kubernetes.io/instance: {{ quote .Release.Name }}
        {{- with .Values.networkPolicy.workers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        {{- if .Values.external.enabled }}
        {{- range .Values.external.sourceRanges }}
        - ipBlock:
            cidr: {{ quote . }}
        {{- end }}
        {{- end }}
    {{- /* A rule with no peers would admit everyone. */}}
    {{- with .Values.networkPolicy.monitoring }}
    - ports:
        - port: {{ include "gradwire.httpPort" $ }}
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
