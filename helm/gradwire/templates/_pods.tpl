{{/* (list $ PLACEMENT): what the specs of all pods share. */}}
{{- define "gradwire.pod" -}}
{{- $values := (first .).Values -}}
automountServiceAccountToken: false
{{- with $values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- /* A Service named gradwire would add GRADWIRE_* variables, which the program reads. */}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
  fsGroupChangePolicy: OnRootMismatch
  {{- range $field, $id := $values.podSecurityContext }}
  {{- if $id }}
  {{ $field }}: {{ int $id }}
  {{- end }}
  {{- end }}
{{- with $values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $field, $value := pick (last .) "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- if $value }}
{{ dict $field $value | toYaml }}
{{- end }}
{{- end }}
{{- end -}}

{{/* (list $ IMAGE): what all containers share. */}}
{{- define "gradwire.container" -}}
{{- $image := last . -}}
image: {{ print $image.repository ":" ($image.tag | default (first .).Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end -}}

{{/* (list SECRET KEY) */}}
{{- define "gradwire.tokenFrom" -}}
- name: GRADWIRE_TOKEN
  valueFrom:
    secretKeyRef:
      name: {{ first . | quote }}
      key: {{ last . | quote }}
{{- end -}}

{{- define "gradwire.adminToken" -}}
{{- include "gradwire.tokenFrom" (list (include "gradwire.secretName" .) .Values.token.key) -}}
{{- end -}}

{{/* A user's text or number as an argument or a variable, where Kubernetes would expand $(NAME). */}}
{{- define "gradwire.literal" -}}
{{- ternary . (toJson .) (kindIs "string" .) | replace "$" "$$" | quote -}}
{{- end -}}
