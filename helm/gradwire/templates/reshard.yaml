{{- $from := int .Values.shards }}
{{- $to := int .Values.reshard.to }}
{{- if $to }}
{{- $sides := dict "from" $from "to" $to }}
{{- range $shard := until $to }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "gradwire.claimName" (list $ $to $shard) }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "gradwire.labels" (list $ "shard") | nindent 4 }}
  annotations:
    {{- /* The next upgrade drops it from the release, and the StatefulSet takes it over. */}}
    helm.sh/resource-policy: keep
spec: {{- include "gradwire.claimSpec" $ | nindent 2 }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "gradwire.name" . }}-reshard
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gradwire.labels" (list . "reshard") | nindent 4 }}
  annotations:
    gradwire/from: {{ quote $from }}
    gradwire/to: {{ quote $to }}
spec:
  {{- /* A second attempt needs new volumes. */}}
  backoffLimit: 0
  template:
    metadata:
      labels: {{- include "gradwire.selector" (list . "reshard") | nindent 8 }}
    spec:
      {{- include "gradwire.pod" (list . .Values) | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: reshard
          {{- include "gradwire.container" (list . .Values.image) | nindent 10 }}
          args:
            - reshard
            {{- range $side, $count := $sides }}
            - --{{ $side }}
            {{- range until $count }}
            - /{{ $side }}/{{ . }}/shard
            {{- end }}
            {{- end }}
          resources: {{- toYaml .Values.reshard.resources | nindent 12 }}
          volumeMounts:
            {{- range $side, $count := $sides }}
            {{- range until $count }}
            - name: {{ $side }}-{{ . }}
              mountPath: /{{ $side }}/{{ . }}
            {{- end }}
            {{- end }}
      volumes:
        {{- range $side, $count := $sides }}
        {{- range until $count }}
        - name: {{ $side }}-{{ . }}
          persistentVolumeClaim:
            claimName: {{ include "gradwire.claimName" (list $ $count .) }}
        {{- end }}
        {{- end }}
{{- end }}
