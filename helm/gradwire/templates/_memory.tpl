{{/* A Kubernetes quantity, as a plain number. */}}
{{- define "gradwire.quantity" -}}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 -}}
{{- $units = merge $units (dict "Ki" 0x1p10 "Mi" 0x1p20 "Gi" 0x1p30 "Ti" 0x1p40 "Pi" 0x1p50 "m" 1e-3) -}}
{{- $unit := regexFind "[A-Za-z]*$" (toString .) -}}
{{- mulf (trimSuffix $unit (toString .)) (get $units $unit) -}}
{{- end -}}

{{- define "gradwire.bytes" -}}
{{- include "gradwire.quantity" . | float64 | ceil | int64 -}}
{{- end -}}

{{/* Sizes that would render, and fail only once a pod or a volume is made. */}}
{{- define "gradwire.guardSizes" -}}
{{- $requests := .Values.resources.requests | default dict -}}
{{- range $name, $limit := .Values.resources.limits -}}
{{- $request := get $requests $name | default 0 -}}
{{- if gt (include "gradwire.quantity" $request | float64) (include "gradwire.quantity" $limit | float64) -}}
{{- fail (printf "resources.requests.%s is %v, but must be within its limit, %v" $name $request $limit) -}}
{{- end -}}
{{- end -}}
{{- if lt (include "gradwire.bytes" .Values.persistence.size | int64) 1000000 -}}
{{- fail (printf "persistence.size is %v, which counts bytes. Add a unit, as in 20Gi" .Values.persistence.size) -}}
{{- end -}}
{{- end -}}

{{/*
--max-memory. Jobs can touch about 1.5 times what they count, and their held pushes can take as much
as they count again, so 40% fits. The reserve is for the program, RocksDB and the sockets.
*/}}
{{- define "gradwire.maxMemory" -}}
{{- $given := .Values.resources.limits.memory -}}
{{- $limit := include "gradwire.bytes" $given | int64 -}}
{{- $reserve := include "gradwire.bytes" "256Mi" | int64 -}}
{{- if le $limit $reserve -}}
{{- fail (printf "resources.limits.memory is %v, but a shard needs more than 256Mi" $given) -}}
{{- end -}}
{{- if .Values.maxMemory -}}
{{- $bytes := include "gradwire.bytes" .Values.maxMemory | int64 -}}
{{- if or (lt $bytes 1) (gt $bytes $limit) -}}
{{- fail (printf "maxMemory is %v, but must be above 0 and within resources.limits.memory, %v" .Values.maxMemory $given) -}}
{{- end -}}
{{- $bytes -}}
{{- else -}}
{{- div (mul (sub $limit $reserve) 40) 100 -}}
{{- end -}}
{{- end -}}
