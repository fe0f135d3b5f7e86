{{- $policy := .Values.service.ipFamilyPolicy -}}
# For clients: every router that has a ready group.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "shardline.routerLabels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  {{- /* An address outside the cluster gains a second family only when asked. */}}
  {{- if or $policy (eq .Values.service.type "ClusterIP") }}
  ipFamilyPolicy: {{ $policy | default "PreferDualStack" }}
  {{- end }}
  selector: {{- include "shardline.routerLabels" . | nindent 4 }}
  ports: {{- include "shardline.clientPorts" . | nindent 4 }}
---
# The same routers one by one, for clients that balance for themselves.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-routers
  labels: {{- include "shardline.routerLabels" . | nindent 4 }}
spec:
  clusterIP: None
  ipFamilyPolicy: {{ $policy | default "PreferDualStack" }}
  selector: {{- include "shardline.routerLabels" . | nindent 4 }}
  ports: {{- include "shardline.clientPorts" . | nindent 4 }}
{{- $linkerd := eq .Values.mesh.kind "linkerd" }}
{{- range $cell := until (int .Values.cells) }}
---
# For one cell's shards. Its address outlives the router's pod, so they wait for no DNS cache.
# It has one family, since ranks reach each other in the family by which they reach it.
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-router-{{ $cell }}
  labels: {{- include "shardline.routerLabels" $ | nindent 4 }}
  {{- if $linkerd }}
  annotations:
    config.linkerd.io/opaque-ports: "5560"
  {{- end }}
spec:
  publishNotReadyAddresses: true  # The router is not ready until they have joined it.
  selector:
    statefulset.kubernetes.io/pod-name: {{ $.Release.Name }}-router-{{ $cell }}
  ports:
    - name: shards
      port: 5560
      appProtocol: {{ $linkerd | ternary "linkerd.io/opaque" "tcp" }}
{{- end }}
