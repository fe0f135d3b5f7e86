{{- define "shardline.groupPod" -}}
{{- $groups := .Values.groups -}}
metadata:
  labels:
    {{- include "shardline.cellLabels" . | nindent 4 }}
    {{- include "shardline.meshLabels" . | indent 4 }}
  annotations:
    {{- $ours := include "shardline.groupAnnotations" . | fromYaml }}
    {{- mergeOverwrite $ours $groups.annotations | toYaml | nindent 4 }}
spec:
  {{- $rules := include "shardline.groupRules" . | fromYamlArray }}
  {{- $pod := include "shardline.pod" (dict "Values" .Values "rules" $rules) | fromYaml }}
  {{- mergeOverwrite $pod $groups.pod | toYaml | nindent 2 }}
  {{- include "shardline.volumes" . | nindent 2 }}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ $groups.sharedMemory }}}
  containers:
    - name: shards
      image: {{ .Values.image | quote }}
      args:
        - shard
        - --router=tcp://{{ .Release.Name }}-router-{{ .cell }}:5560
        {{- /* LeaderWorkerSet's own variables give the group's name, its size and this pod's place. */}}
        {{- if eq (int $groups.podsPerGroup) 1 }}
        - --group=$(POD_NAME)
        {{- end }}
        - --local-ranks={{ $groups.ranksPerPod }}
        {{- if gt (int $groups.pipelineParallelSize) 1 }}
        - --pipeline-parallel-size={{ $groups.pipelineParallelSize }}
        {{- end }}
        - --device={{ $groups.device }}
        - "--host={{ include "shardline.host" . }}"
        - --health-port=5561
        {{- $owned := "router|group|rank|gpu|nodes?|tp|(tensor|pipeline)-parallel-size|local-.*|device|health-port" }}
        {{- include "shardline.flags" (dict "flags" $groups.flags "owned" $owned) | indent 8 }}
      env: {{- include "shardline.env" . | nindent 8 }}
      ports:
        - {name: health, containerPort: 5561}
      {{- $gpus := dict "limits" (dict "nvidia.com/gpu" $groups.ranksPerPod) }}
      resources: {{ mergeOverwrite (eq $groups.device "cuda" | ternary $gpus dict) $groups.resources | toJson }}
      # Longer than the router's: shards that stop with it find it draining, and stay to finish.
      lifecycle:
        preStop:
          sleep: {seconds: 7}
      {{- include "shardline.probes" 5561 | nindent 6 }}
      {{- include "shardline.container" . | nindent 6 }}
        - {name: shm, mountPath: /dev/shm}
{{- end }}

{{- $groups := .Values.groups }}
{{- $ranks := mul $groups.ranksPerPod $groups.podsPerGroup }}
{{- $stages := int ($groups.pipelineParallelSize | default 1) }}
{{- if mod $ranks $stages }}
{{- fail (printf "groups.pipelineParallelSize is %d, which does not divide a group's %d ranks (groups.ranksPerPod x groups.podsPerGroup)" $stages $ranks) }}
{{- end }}
{{- $spansPods := gt (int $groups.podsPerGroup) 1 }}
{{- range $cell := until (int .Values.cells) }}
{{- $here := dict "Values" $.Values "Release" $.Release "cell" $cell }}
---
apiVersion: {{ $spansPods | ternary "leaderworkerset.x-k8s.io/v1" "apps/v1" }}
kind: {{ $spansPods | ternary "LeaderWorkerSet" "Deployment" }}
metadata:
  name: {{ $.Release.Name }}-cell-{{ $cell }}
  labels: {{- include "shardline.cellLabels" $here | nindent 4 }}
spec:
  {{- if not $.Values.autoscaling.enabled }}
  replicas: {{ $groups.perCell }}
  {{- end }}
  {{- if $spansPods }}
  startupPolicy: LeaderCreated  # The leader cannot be ready before its workers are.
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ toJson $groups.rollout }}
  leaderWorkerTemplate:
    size: {{ $groups.podsPerGroup }}
    restartPolicy: None  # Survivors keep their weights.
    workerTemplate: {{- include "shardline.groupPod" $here | nindent 6 }}
  {{- else }}
  progressDeadlineSeconds: 4500  # a download, loading and warming up
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ toJson $groups.rollout }}
  selector:
    matchLabels: {{- include "shardline.cellLabels" $here | nindent 6 }}
  template: {{- include "shardline.groupPod" $here | nindent 4 }}
  {{- end }}
{{- end }}
