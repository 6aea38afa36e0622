{{/*
(SHARDS). A volume's name holds the number of shards, so no shard ever mounts the data of another
count. As Kubernetes lets no StatefulSet rename its volumes, it also refuses a change of `shards`
that the chart cannot see, such as one from `helm template` or `helm rollback`.
*/}}
{{- define "gradwire.volume" }}data-of-{{ int . }}{{ end -}}

{{/* (list $ SHARDS SHARD): the name that the StatefulSet gives to that shard's claim. */}}
{{- define "gradwire.claimName" -}}
{{ include "gradwire.volume" (index . 1) }}-{{ include "gradwire.name" (first .) }}-{{ last . }}
{{- end -}}

{{- define "gradwire.claimSpec" -}}
{{- with .Values.persistence -}}
accessModes: [{{ .accessMode }}]
{{- with .storageClass }}
storageClassName: {{ ternary "" . (eq . "-") | quote }}
{{- end }}
resources:
  requests:
    storage: {{ toJson .size }}
{{- end -}}
{{- end -}}
