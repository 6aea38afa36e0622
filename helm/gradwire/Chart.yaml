apiVersion: v2
name: gradwire
description: The shards of gradwire, a parameter server that compresses both ways
type: application
version: 0.1.0
appVersion: 0.1.0
# For the pod-index label, which tells a shard its place, and a Job's podReplacementPolicy.
kubeVersion: ">=1.29.0-0"
annotations:
  licenses: Apache-2.0
