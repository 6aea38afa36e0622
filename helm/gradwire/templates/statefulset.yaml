{{- define "gradwire.shardEnv" -}}
- name: POD_INDEX
  valueFrom:
    fieldRef:
      fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
- name: CPUS
  valueFrom:
    resourceFieldRef:
      resource: requests.cpu
      divisor: "1"
- name: GRADWIRE_LOG_LEVEL
  value: {{ .Values.log.level }}
- name: GRADWIRE_LOG_FORMAT
  value: {{ .Values.log.format }}
{{- /* For `kubectl exec POD -- gradwire status`. */}}
- name: GRADWIRE_SERVERS
  value: {{ include "gradwire.servers" . }}
{{- include "gradwire.adminToken" . | nindent 0 }}
{{- end -}}

{{- include "gradwire.guard" . -}}
{{- /* It is gone while the data is resharded, so that it can return with other volumes. */ -}}
{{- if not (int .Values.reshard.to) }}
{{- $selector := include "gradwire.selector" (list . "shard") }}
{{- $anywhere := ternary "[::]" "0.0.0.0" .Values.ipv6 }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "gradwire.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gradwire.labels" (list . "shard") | nindent 4 }}
spec:
  serviceName: {{ include "gradwire.name" . }}
  replicas: {{ ternary 0 (int .Values.shards) .Values.stopped }}
  podManagementPolicy: Parallel
  updateStrategy:
    type: {{ .Values.updateStrategy }}
    {{- if eq .Values.updateStrategy "RollingUpdate" }}
    {{- /* Left to its default, this would outlive a change to OnDelete and make it invalid. */}}
    rollingUpdate:
      partition: 0
    {{- end }}
  persistentVolumeClaimRetentionPolicy:
    whenDeleted: {{ .Values.persistence.whenDeleted }}
    whenScaled: Retain
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (fromYaml $selector) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "gradwire.pod" (list . .Values) | nindent 6 }}
      terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
      {{- with .Values.spread }}
      topologySpreadConstraints:
        {{- range . }}
        - maxSkew: 1
          topologyKey: {{ quote .topologyKey }}
          whenUnsatisfiable: {{ .whenUnsatisfiable }}
          labelSelector:
            matchLabels: {{- $selector | nindent 14 }}
        {{- end }}
      {{- end }}
      containers:
        - name: shard
          {{- include "gradwire.container" (list . .Values.image) | nindent 10 }}
          args:
            - serve
            - --listen={{ $anywhere }}:{{ include "gradwire.port" . }}
            - --http={{ $anywhere }}:{{ include "gradwire.httpPort" . }}
            - --shard=$(POD_INDEX)
            - --shards={{ int .Values.shards }}
            {{- /* Not the volume's root, where some storage systems keep files of their own. */}}
            - --data-dir=/data/shard
            - --durability={{ .Values.durability }}
            - --checkpoint-interval={{ int .Values.checkpointInterval }}
            - --threads=$(CPUS)
            - --max-memory={{ include "gradwire.maxMemory" . }}
          env: {{- include "gradwire.env" (list "" .Values (include "gradwire.shardEnv" .)) | nindent 12 }}
          ports:
            - name: workers
              containerPort: {{ include "gradwire.port" . }}
            - name: http
              containerPort: {{ include "gradwire.httpPort" . }}
          {{- range $probe, $path := dict "startup" "/healthz" "readiness" "/readyz" "liveness" "/healthz" }}
          {{ $probe }}Probe:
            httpGet:
              path: {{ $path }}
              port: http
            {{- range $field, $value := get $.Values.probes $probe }}
            {{ $field }}: {{ int $value }}
            {{- end }}
          {{- end }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          {{- $data := list (include "gradwire.volume" .Values.shards) "/data" }}
          volumeMounts: {{- include "gradwire.volumeMounts" (list "" .Values $data) | nindent 12 }}
      {{- with .Values.extraVolumes }}
      volumes: {{- toYaml . | nindent 8 }}
      {{- end }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: {{ include "gradwire.volume" .Values.shards }}
      spec: {{- include "gradwire.claimSpec" . | nindent 8 }}
{{- end }}
