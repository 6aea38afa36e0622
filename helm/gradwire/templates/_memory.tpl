{{/* A Kubernetes quantity, in bytes. */}}
{{- define "gradwire.bytes" -}}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 -}}
{{- $units = merge $units (dict "Ki" 0x1p10 "Mi" 0x1p20 "Gi" 0x1p30 "Ti" 0x1p40 "Pi" 0x1p50 "m" 1e-3) -}}
{{- $unit := regexFind "[A-Za-z]*$" (toString .) -}}
{{- mulf (trimSuffix $unit (toString .)) (get $units $unit) | ceil | int64 -}}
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
