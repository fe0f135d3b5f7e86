{{- if gt (len .Release.Name) 36 }}
{{- fail "the release's name is over 36 characters, so its pods' labels would be too long" }}
{{- end }}
# A StatefulSet, because a cell must never have two routers: its shards would split between them.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "shardline.routerLabels" . | nindent 4 }}
spec:
  replicas: {{ .Values.cells }}
  serviceName: {{ .Release.Name }}-routers
  # A router is unready until a group joins it, and must not hold back the next cell's.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "shardline.routerLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "shardline.routerLabels" . | nindent 8 }}
        {{- include "shardline.meshLabels" . | indent 8 }}
      annotations:
        {{- $ours := include "shardline.routerAnnotations" . | fromYaml }}
        {{- mergeOverwrite $ours .Values.router.annotations | toYaml | nindent 8 }}
    spec:
      {{- $rules := include "shardline.routerRules" . | fromYamlArray }}
      {{- $pod := include "shardline.pod" (dict "Values" .Values "rules" $rules) | fromYaml }}
      {{- mergeOverwrite $pod .Values.router.pod | toYaml | nindent 6 }}
      {{- include "shardline.volumes" . | nindent 6 }}
      containers:
        - name: router
          image: {{ .Values.router.image | default .Values.image | quote }}
          args:
            - router
            - {{ .Values.model | quote }}
            {{- $host := include "shardline.host" . }}
            - "--host={{ $host }}"
            - --shard-endpoint=tcp://{{ eq $host "::" | ternary "[::]" $host }}:5560
            - --drain-timeout={{ .Values.drainSeconds }}
            {{- $owned := "port|http-port|shard-endpoint|drain-timeout|api-key|tls-.*" }}
            {{- include "shardline.flags" (dict "flags" .Values.router.flags "owned" $owned) | indent 12 }}
          env:
            {{- include "shardline.env" . | nindent 12 }}
            {{- with .Values.secrets.apiKey }}
            - name: SHARDLINE_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ . }}, key: api-key}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: shards, containerPort: 5560}
          resources: {{ toJson .Values.router.resources }}
          # A draining router refuses requests, so it first waits for the Service to forget it.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          {{- include "shardline.probes" 50051 | nindent 10 }}
          {{- include "shardline.container" . | nindent 10 }}
