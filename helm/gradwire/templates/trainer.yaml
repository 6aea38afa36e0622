{{- define "gradwire.trainerEnv" -}}
{{- $trainer := .Values.trainer -}}
- name: GRADWIRE_SERVERS
  value: {{ include "gradwire.servers" . }}
- name: GRADWIRE_JOB
  value: {{ include "gradwire.literal" $trainer.job }}
{{- if $trainer.tokenSecret }}
{{- include "gradwire.tokenFrom" (list $trainer.tokenSecret "token") | nindent 0 }}
{{- else }}
{{- include "gradwire.adminToken" . | nindent 0 }}
{{- end }}
- name: RANK
  valueFrom:
    fieldRef:
      fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
- name: WORLD_SIZE
  value: {{ int $trainer.workers | quote }}
{{- /* PyTorch would start a thread for each core of the node. */}}
- name: OMP_NUM_THREADS
  valueFrom:
    resourceFieldRef:
      resource: requests.cpu
      divisor: "1"
{{- end -}}

{{- define "gradwire.trainerPod" -}}
{{- $trainer := .Values.trainer -}}
metadata:
  labels: {{- include "gradwire.selector" (list . "trainer") | nindent 4 }}
spec:
  {{- include "gradwire.pod" (list . $trainer) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: trainer
      {{- include "gradwire.container" (list . $trainer.image) | nindent 6 }}
      {{- with $trainer.args }}
      args:
        {{- range . }}
        - {{ include "gradwire.literal" . }}
        {{- end }}
      {{- end }}
      env: {{- include "gradwire.env" (list "trainer." $trainer (include "gradwire.trainerEnv" .)) | nindent 8 }}
      resources: {{- toYaml $trainer.resources | nindent 8 }}
      volumeMounts: {{- include "gradwire.volumeMounts" (list "trainer." $trainer (list "tmp" "/tmp")) | nindent 8 }}
  volumes:
    - name: tmp
      emptyDir: {}
    {{- with $trainer.extraVolumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end -}}

{{- $trainer := .Values.trainer }}
{{- if $trainer.enabled }}
{{- if gt (len $trainer.job) 128 }}
{{- fail (printf "trainer.job has %d bytes; the limit is 128" (len $trainer.job)) }}
{{- else if gt (int $trainer.workers) 4096 }}
{{- fail (printf "trainer.workers is %v; the limit is 4096" $trainer.workers) }}
{{- end }}
{{- $name := printf "%s-trainer-%s" (include "gradwire.name" .) (sha256sum $trainer.job | trunc 8) }}
{{- $pod := include "gradwire.trainerPod" . }}
{{- $old := lookup "batch/v1" "Job" .Release.Namespace $name }}
{{- if and $old (ne (dig "metadata" "annotations" "gradwire/pod" "" $old) (sha256sum $pod)) }}
{{- fail (printf "this would change the pods of the Job %s, which Kubernetes does not allow. Start another run with a new trainer.job, or end this one with trainer.enabled=false" $name) }}
{{- end }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gradwire.labels" (list . "trainer") | nindent 4 }}
  annotations:
    gradwire/pod: {{ sha256sum $pod | quote }}
spec:
  completionMode: Indexed
  completions: {{ int $trainer.workers }}
  parallelism: {{ int $trainer.workers }}
  backoffLimit: {{ int $trainer.backoffLimit }}
  {{- /* Two pods must not claim one rank. */}}
  podReplacementPolicy: Failed
  template: {{- $pod | nindent 4 }}
{{- end }}
