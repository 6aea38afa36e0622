{{/*
Refuses values that do not fit what the cluster holds. Each guard gets this as its context:

  root     $
  name     gradwire.name
  shards   the value
  fleet    the StatefulSet, or an empty dict
  job      the Job that reshards, or an empty dict
  claims   the release's claims, as lists under their number of shards
*/}}
{{- define "gradwire.guard" -}}
{{- $name := include "gradwire.name" . -}}
{{- include "gradwire.guardSizes" . -}}
{{- $claims := dict -}}
{{- range (lookup "v1" "PersistentVolumeClaim" .Release.Namespace "").items -}}
  {{- if regexMatch (printf "^data-of-[0-9]+-%s-[0-9]+$" $name) .metadata.name -}}
    {{- $count := regexFind "[0-9]+" .metadata.name -}}
    {{- $_ := set $claims $count (append (get $claims $count | default list) .) -}}
  {{- end -}}
{{- end -}}
{{- $found := dict "root" . "name" $name "shards" (int .Values.shards | toString) "claims" $claims
      "fleet" (lookup "apps/v1" "StatefulSet" .Release.Namespace $name)
      "job" (lookup "batch/v1" "Job" .Release.Namespace (print $name "-reshard")) -}}
{{- include "gradwire.guardName" $found -}}
{{- include "gradwire.guardShards" $found -}}
{{- include "gradwire.guardRetention" $found -}}
{{- if int .Values.reshard.to -}}
  {{- include "gradwire.guardReshard" $found -}}
{{- else if $found.fleet -}}
  {{- include "gradwire.guardClaimSpec" $found -}}
{{- end -}}
{{- end -}}

{{/* Not empty under `helm template`, and so Argo CD. With a cluster, even a list of none is a map. */}}
{{- define "gradwire.offline" -}}
{{- if not (lookup "v1" "PersistentVolumeClaim" .Release.Namespace "") }}offline{{ end -}}
{{- end -}}

{{/* (list CONTEXT SHARDS) */}}
{{- define "gradwire.deleteClaims" -}}
kubectl -n {{ (first .).root.Release.Namespace }} delete pvc
{{- range get (first .).claims (last .) }} {{ .metadata.name }}{{ end -}}
{{- end -}}

{{/* Under another name the shards would start on empty volumes. The Service is always there. */}}
{{- define "gradwire.guardName" -}}
{{- $selector := include "gradwire.selector" (list .root "shard") | fromYaml -}}
{{- range (lookup "v1" "Service" .root.Release.Namespace "").items -}}
  {{- $ours := eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" .) $.root.Release.Name -}}
  {{- if and $ours (deepEqual .spec.selector $selector) (ne .metadata.name $.name) -}}
    {{- fail (printf "this would rename %s to %s, and leave its volumes behind. Set fullnameOverride=%s" .metadata.name $.name .metadata.name) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* The StatefulSet knows which volumes are current. Without it the Job does, or else nothing. */}}
{{- define "gradwire.guardShards" -}}
{{- $how := `follow "Changing the number of shards" in docs/guide/kubernetes.md` -}}
{{- if .fleet -}}
  {{- $stored := regexFind "[0-9]+" (first .fleet.spec.volumeClaimTemplates).metadata.name -}}
  {{- if ne $stored .shards -}}
    {{- fail (printf "shards is %s, but the data is stored for %s. Set shards=%s, or %s" .shards $stored $stored $how) -}}
  {{- end -}}
{{- else if .job -}}
  {{- $from := get .job.metadata.annotations "gradwire/from" -}}
  {{- $to := get .job.metadata.annotations "gradwire/to" -}}
  {{- $complete := false -}}
  {{- range .job.status.conditions -}}
    {{- if and (eq .type "Complete") (eq .status "True") }}{{ $complete = true }}{{ end -}}
  {{- end -}}
  {{- if not (has .shards (list $from $to)) -}}
    {{- fail (printf "shards is %s, but the data is being resharded from %s to %s. Set one of those" .shards $from $to) -}}
  {{- else if and (eq .shards $to) (not $complete) -}}
    {{- fail (printf "shards is %s, but the Job %s has not completed. Wait for it, or go back with shards=%s and reshard.to=0" $to .job.metadata.name $from) -}}
  {{- end -}}
{{- else -}}
  {{- range $stored, $_ := omit .claims .shards (int .root.Values.reshard.to | toString) -}}
    {{- $delete := include "gradwire.deleteClaims" (list $ $stored) -}}
    {{- if hasKey $.claims $.shards -}}
      {{- fail (printf "there are volumes for both %s and %s shards, and nothing says which are current. If those for %s are, discard the others: %s" $.shards $stored $.shards $delete) -}}
    {{- end -}}
    {{- fail (printf "shards is %s, but the data is stored for %s. Set shards=%s, or %s, or discard the data: %s" $.shards $stored $stored $how $delete) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Kubernetes applies the policy through the pods, so without them the old one would stay. */}}
{{- define "gradwire.guardRetention" -}}
{{- $new := .root.Values.persistence.whenDeleted -}}
{{- $old := dig "spec" "persistentVolumeClaimRetentionPolicy" "whenDeleted" $new .fleet -}}
{{- if and .root.Values.stopped (ne $old $new) -}}
  {{- fail "persistence.whenDeleted takes effect only on running shards. Change it with stopped=false" -}}
{{- end -}}
{{- end -}}

{{- define "gradwire.guardReshard" -}}
{{- $values := .root.Values -}}
{{- $namespace := .root.Release.Namespace -}}
{{- $to := int $values.reshard.to | toString -}}
{{- if eq $to .shards -}}
  {{- fail (printf "reshard.to and shards are both %s. Keep the old shards until the Job has completed, and then set reshard.to=0" $to) -}}
{{- else if or (not $values.stopped) $values.trainer.enabled (ne $values.persistence.whenDeleted "Retain") -}}
  {{- fail "reshard.to needs stopped=true, trainer.enabled=false and persistence.whenDeleted=Retain. Upgrade to those first" -}}
{{- end -}}
{{- if .job -}}
  {{- if ne $to (get .job.metadata.annotations "gradwire/to") -}}
    {{- fail (printf "reshard.to is %s, but the Job %s copies to another number. Set reshard.to=0 first" $to .job.metadata.name) -}}
  {{- end -}}
{{- else if hasKey .claims $to -}}
  {{- fail (printf "there already are volumes for %s shards, and resharding needs new ones. If they are left over, discard them: %s" $to (include "gradwire.deleteClaims" (list . $to))) -}}
{{- end -}}
{{- $sources := get .claims .shards | default list -}}
{{- if and (or .fleet .claims) (ne (len $sources) (int .shards)) -}}
  {{- fail (printf "resharding needs the volumes of all %s shards, but there are %d" .shards (len $sources)) -}}
{{- end -}}
{{- range $shard, $claim := $sources -}}
  {{- if lookup "v1" "Pod" $namespace (printf "%s-%d" $.name $shard) -}}
    {{- fail (printf "the pod %s-%d still exists. First upgrade to stopped=true alone, and wait until the pods are gone" $.name $shard) -}}
  {{- else if $claim.metadata.ownerReferences -}}
    {{- fail (printf "the volume %s has an owner, and could be deleted with it. Run the shards once with persistence.whenDeleted=Retain" $claim.metadata.name) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Kubernetes would refuse these too, but halfway through the upgrade and with no remedy. */}}
{{- define "gradwire.guardClaimSpec" -}}
{{- $old := (first .fleet.spec.volumeClaimTemplates).spec -}}
{{- $new := include "gradwire.claimSpec" .root | fromYaml -}}
{{- if ne (include "gradwire.bytes" $old.resources.requests.storage) (include "gradwire.bytes" $new.resources.requests.storage) -}}
  {{- fail (printf `persistence.size was %s, and an upgrade cannot change it. Follow "Growing the volumes" in docs/guide/kubernetes.md` $old.resources.requests.storage) -}}
{{- end -}}
{{- if not (deepEqual (pick $old "accessModes" "storageClassName") (pick $new "accessModes" "storageClassName")) -}}
  {{- fail "persistence.storageClass and persistence.accessMode cannot change, since the volumes exist" -}}
{{- end -}}
{{- end -}}
