{{- /*
One budget over every pod. A cell is down without its router or without its last group, so a budget
for each role, or for each cell, would let one drain take a part of every cell at once.
*/ -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "shardline.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  # Routers and groups are unready without each other, which must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "shardline.labels" . | nindent 6 }}
