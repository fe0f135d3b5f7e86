{{/*
Where pods would rather run. Spreading each role alone would put one cell's router beside another's
group, and that node's death would stop both cells. So it is whole cells that are kept apart.

These are affinities, since topologySpreadConstraints pass over every node that has no zone.
*/}}

{{/* Takes the root with `rules` added. A rule has a selector, and a weight for `nodes` and `zones`. */}}
{{- define "shardline.affinity" -}}
{{- $keys := dict "nodes" "kubernetes.io/hostname" "zones" "topology.kubernetes.io/zone" }}
{{- $affinity := dict }}
{{- range $rule := .rules }}
{{- range $over, $key := $keys }}
{{- if get ($.Values.spread | default dict) $over }}
{{- $weight := int (get $rule $over) }}
{{- $kind := gt $weight 0 | ternary "podAffinity" "podAntiAffinity" }}
{{- $term := dict "topologyKey" $key "labelSelector" $rule.selector }}
{{- $weighted := dict "weight" (max $weight (sub 0 $weight)) "podAffinityTerm" $term }}
{{- $field := "preferredDuringSchedulingIgnoredDuringExecution" }}
{{- $_ := set $affinity $kind (dict $field (append (dig $kind $field list $affinity) $weighted)) }}
{{- end }}
{{- end }}
{{- end }}
{{- with $affinity }}
affinity: {{ toJson . }}
{{- end }}
{{- end }}

{{/* Routers share one template, which cannot name a cell. The groups' rules bind them too. */}}
{{- define "shardline.routerRules" -}}
- selector:
    matchLabels: {{- include "shardline.routerLabels" . | nindent 6 }}
  nodes: -100
  zones: -100
{{- end }}

{{/* Takes the root with `cell` added. A rule between groups counts twice, since both have it. */}}
{{- define "shardline.groupRules" -}}
{{- $router := printf "%s-router-%d" .Release.Name .cell -}}
- selector:
    matchLabels: {{- include "shardline.groupLabels" . | nindent 6 }}
    matchExpressions: [{key: shardline/cell, operator: NotIn, values: [{{ .cell | quote }}]}]
  nodes: -100
  zones: -100
- selector:
    matchLabels: {{- include "shardline.routerLabels" . | nindent 6 }}
    matchExpressions:
      - {key: statefulset.kubernetes.io/pod-name, operator: NotIn, values: [{{ $router | quote }}]}
  nodes: -100
  zones: -100
- selector:
    matchLabels:
      statefulset.kubernetes.io/pod-name: {{ $router | quote }}
  nodes: 50
  zones: 50
- selector:
    matchLabels: {{- include "shardline.cellLabels" . | nindent 6 }}
  nodes: -50
  {{- /* The pods of one group exchange tensors in every step, so they keep to one zone. */}}
  zones: {{ gt (int .Values.groups.podsPerGroup) 1 | ternary 100 -50 }}
{{- end }}
