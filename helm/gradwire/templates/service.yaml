apiVersion: v1
kind: Service
metadata:
  name: {{ include "gradwire.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "gradwire.labels" (list . "shard") | nindent 4 }}
spec:
  clusterIP: None
  {{- /* Workers find a recovering shard at once, and Prometheus sees that it is not up. */}}
  publishNotReadyAddresses: true
  selector: {{- include "gradwire.selector" (list . "shard") | nindent 4 }}
  ports:
    - name: workers
      port: {{ include "gradwire.port" . }}
      targetPort: workers
      appProtocol: tcp
    - name: http
      port: {{ include "gradwire.httpPort" . }}
      targetPort: http
      appProtocol: http
