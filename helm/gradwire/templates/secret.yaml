{{- $name := include "gradwire.secretName" . }}
{{- $old := lookup "v1" "Secret" .Release.Namespace $name }}
{{- if .Values.token.existingSecret }}
{{- if and (eq $name (print (include "gradwire.name" .) "-token")) (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $old) }}
{{- fail (printf "token.existingSecret is the chart's own Secret %s, which Helm would then delete. Copy it to another name" $name) }}
{{- end }}
{{- else }}
{{- $token := dig "data" .Values.token.key "" $old }}
{{- if not (or $token (include "gradwire.offline" .)) }}
{{- /* A new token would reach only the shards that happen to restart. */}}
{{- $fleet := lookup "apps/v1" "StatefulSet" .Release.Namespace (include "gradwire.name" .) }}
{{- if and (dig "spec" "replicas" 0 $fleet) (contains (quote $name) (toJson $fleet)) }}
{{- fail (printf "the shards' token is no longer under the key %s of the Secret %s. Restore it, or set token.existingSecret" .Values.token.key $name) }}
{{- end }}
{{- $token = randAlphaNum 43 | b64enc }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gradwire.labels" (list . "token") | nindent 4 }}
type: Opaque
{{- /* Otherwise the Job of token-maker.yaml fills it. */}}
{{- with $token }}
data:
  {{ quote $.Values.token.key }}: {{ quote . }}
{{- end }}
{{- end }}
