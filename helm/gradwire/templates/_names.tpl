{{/*
What every object's name starts with. It has at most 40 characters, which leaves room for the
suffixes that the chart and Kubernetes add. A release name that would not make a valid Service name
is bent into one, with a hash that keeps it apart from others.
*/}}
{{- define "gradwire.name" -}}
{{- $name := ternary .Release.Name (print .Release.Name "-gradwire") (contains "gradwire" .Release.Name) -}}
{{- if .Values.fullnameOverride -}}
{{- .Values.fullnameOverride -}}
{{- else if regexMatch "^[a-z][-a-z0-9]{0,39}$" $name -}}
{{- $name -}}
{{- else -}}
{{- print "gw-" (replace "." "-" $name) | trunc 31 | trimSuffix "-" }}-{{ sha256sum .Release.Name | trunc 8 -}}
{{- end -}}
{{- end -}}

{{/* (list $ COMPONENT). Pods carry no version, so that a new chart alone restarts nothing. */}}
{{- define "gradwire.selector" -}}
app.kubernetes.io/name: gradwire
app.kubernetes.io/instance: {{ quote (first .).Release.Name }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{/* (list $ COMPONENT [THE USER'S LABELS]). The chart's own win. */}}
{{- define "gradwire.labels" -}}
{{- $root := first . -}}
{{- $labels := include "gradwire.selector" (slice . 0 2) | fromYaml -}}
{{- $_ := set $labels "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{- $_ = set $labels "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- $_ = set $labels "helm.sh/chart" (print $root.Chart.Name "-" $root.Chart.Version | replace "+" "_") -}}
{{- range slice . 2 }}{{ $labels = merge $labels . }}{{ end -}}
{{- toYaml $labels -}}
{{- end -}}

{{- define "gradwire.secretName" -}}
{{- .Values.token.existingSecret | default (print (include "gradwire.name" .) "-token") -}}
{{- end -}}

{{- define "gradwire.port" }}7600{{ end -}}
{{- define "gradwire.httpPort" }}7700{{ end -}}

{{/* GRADWIRE_SERVERS inside the cluster. */}}
{{- define "gradwire.servers" -}}
{{- $name := include "gradwire.name" . -}}
{{- range $shard := until (int .Values.shards) -}}
{{- if $shard }},{{ end -}}
{{ $name }}-{{ $shard }}.{{ $name }}.{{ $.Release.Namespace }}.svc.{{ $.Values.clusterDomain }}:{{ include "gradwire.port" $ }}
{{- end -}}
{{- end -}}
