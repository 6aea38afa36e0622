{{/*
The user's additions to a pod. Each takes (list PREFIX VALUES OWN): the start of the values' path,
for errors; the map that holds them; and what the chart itself has put there, as YAML or a list.
Kubernetes would let a second variable of one name win silently, and refuses the other clashes only
when it makes a pod, after the upgrade has stopped the old one.
*/}}
{{- define "gradwire.env" -}}
{{- $taken := dict -}}
{{- range last . | fromYamlArray }}{{ $_ := set $taken .name "the chart" }}{{ end -}}
{{- last . -}}
{{- range (index . 1).extraEnv -}}
  {{- if hasKey $taken .name -}}
    {{- fail (printf "%sextraEnv has %s, which %s sets. Remove it" (first $) .name (get $taken .name)) -}}
  {{- end -}}
  {{- $_ := set $taken .name "an earlier entry" -}}
  {{- $entry := . -}}
  {{- if and (hasKey . "value") (not (kindIs "string" .value)) -}}
    {{- $entry = dict "name" .name "value" (toJson .value) -}}
  {{- end -}}
  {{- list $entry | toYaml | nindent 0 -}}
{{- end -}}
{{- end -}}

{{/* OWN is the name and the path of the chart's one volume. */}}
{{- define "gradwire.volumeMounts" -}}
{{- $values := index . 1 -}}
{{- $name := first (last .) -}}
{{- $path := last (last .) -}}
{{- $volumes := list -}}
{{- range $values.extraVolumes -}}
  {{- if or (eq .name $name) (has .name $volumes) -}}
    {{- fail (printf "%sextraVolumes has %s, which is taken. Choose another name" (first $) .name) -}}
  {{- end -}}
  {{- $volumes = append $volumes .name -}}
{{- end -}}
{{- $paths := list $path -}}
{{- range $values.extraVolumeMounts -}}
  {{- if not (has .name $volumes) -}}
    {{- fail (printf "%sextraVolumeMounts has %s, which is not in %sextraVolumes" (first $) .name (first $)) -}}
  {{- else if or (has (clean .mountPath) $paths) (hasPrefix (print $path "/") (clean .mountPath)) -}}
    {{- fail (printf "%sextraVolumeMounts has the path %s, which belongs to another volume. Choose another path" (first $) .mountPath) -}}
  {{- end -}}
  {{- $paths = append $paths (clean .mountPath) -}}
{{- end -}}
- name: {{ $name }}
  mountPath: {{ $path }}
{{- with $values.extraVolumeMounts }}{{ toYaml . | nindent 0 }}{{ end -}}
{{- end -}}
