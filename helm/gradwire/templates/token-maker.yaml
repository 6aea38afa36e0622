{{- /*
A render that cannot see the cluster cannot read the token back, and would make another each time.
So it leaves the Secret empty, and this Job fills it once. Pods that need the token wait for it.
*/}}
{{- define "gradwire.tokenPod" -}}
{{- $secret := include "gradwire.secretName" . -}}
{{- $values := set (omit .Values "serviceAccountName") "serviceAccountName" $secret -}}
metadata:
  labels: {{- include "gradwire.selector" (list . "token") | nindent 4 }}
spec:
  {{- include "gradwire.pod" (list (dict "Values" $values) .Values) | nindent 2 }}
  restartPolicy: OnFailure
  containers:
    - name: token
      {{- include "gradwire.container" (list . .Values.image) | nindent 6 }}
      command:
        - sh
        - -ec
        - {{ .Files.Get "files/make-token.sh" | required "the chart lacks files/make-token.sh" | include "gradwire.literal" }}
      env:
        - name: SECRET_URL
          value: https://kubernetes.default.svc/api/v1/namespaces/{{ .Release.Namespace }}/secrets/{{ $secret }}
        - name: KEY
          value: {{ quote .Values.token.key }}
      workingDir: /account
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {cpu: 500m, memory: 128Mi}
      volumeMounts:
        - name: account
          mountPath: /account
  volumes:
    - name: account
      projected:
        sources:
          - serviceAccountToken: {path: token, expirationSeconds: 600}
          - configMap: {name: kube-root-ca.crt}
{{- end -}}

{{- if and (not .Values.token.existingSecret) (include "gradwire.offline" .) }}
{{- $name := include "gradwire.secretName" . }}
{{- $namespace := quote .Release.Namespace }}
{{- $labels := include "gradwire.labels" (list . "token") | nindent 4 }}
{{- $pod := include "gradwire.tokenPod" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  labels: {{- $labels }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  labels: {{- $labels }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ $name }}]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  labels: {{- $labels }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- /* A Job's pod cannot change, so another pod is another Job. That keeps the token too. */}}
  name: {{ $name }}-{{ sha256sum $pod | trunc 8 }}
  namespace: {{ $namespace }}
  labels: {{- $labels }}
spec:
  template: {{- $pod | nindent 4 }}
{{- end }}
