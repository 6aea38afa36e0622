apiVersion: v1
kind: Pod
metadata:
  name: {{ include "gradwire.name" . }}-test
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gradwire.labels" (list . "test") | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "gradwire.pod" (list . .Values) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: status
      {{- include "gradwire.container" (list . .Values.image) | nindent 6 }}
      args: [status, --timeout=30]
      env:
        - name: GRADWIRE_SERVERS
          value: {{ include "gradwire.servers" . }}
        {{- include "gradwire.adminToken" . | nindent 8 }}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {cpu: 500m, memory: 128Mi}
