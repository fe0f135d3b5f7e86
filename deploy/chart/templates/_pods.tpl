{{/* What routers' and groups' pods have in common. */}}

{{- define "shardline.labels" -}}
app.kubernetes.io/name: shardline
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "shardline.routerLabels" -}}
{{ include "shardline.labels" . }}
app.kubernetes.io/component: router
{{- end }}

{{- define "shardline.groupLabels" -}}
{{ include "shardline.labels" . }}
app.kubernetes.io/component: group
{{- end }}

{{/* Takes the root with `cell` added. */}}
{{- define "shardline.cellLabels" -}}
{{ include "shardline.groupLabels" . }}
shardline/cell: {{ .cell | quote }}
{{- end }}

{{/* The sleep before a stop, the drain, and time to flush spans and exit. */}}
{{- define "shardline.graceSeconds" -}}
{{ add .Values.drainSeconds 20 }}
{{- end }}

{{/* Takes `flags`, and `owned`: a pattern for those that the rest of the chart depends on. */}}
{{- define "shardline.flags" -}}
{{- range $name, $value := .flags }}
{{- if regexMatch (printf "^(host|shard-secret|%s)$" $.owned) $name }}
{{- fail (printf "flags cannot set %s: the chart decides it (see values.yaml)" $name) }}
{{- end }}
{{- range kindIs "slice" $value | ternary $value (list $value) }}
{{- if not (kindIs "bool" .) }}
- {{ printf "--%s=%s" $name (include "shardline.text" .) | quote }}
{{- else if . }}
- --{{ $name }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Helm would print 4194304 as 4.194304e+06. */}}
{{- define "shardline.text" -}}
{{ kindIs "string" . | ternary . (toJson .) }}
{{- end }}

{{- define "shardline.env" -}}
- name: POD_NAME
  valueFrom:
    fieldRef: {fieldPath: metadata.name}
- name: SHARDLINE_SHARD_SECRET
  valueFrom:
    secretKeyRef:
      name: {{ .Values.secrets.shardSecret | default (printf "%s-shard-secret" .Release.Name) }}
      key: shard-secret
{{- with .Values.secrets.hfToken }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ . }}, key: hf-token}
{{- end }}
{{- $pod := printf "k8s.namespace.name=%s,k8s.pod.name=$(POD_NAME)" .Release.Namespace }}
{{- $defaults := dict "SHARDLINE_LOG_FORMAT" "json" "OTEL_RESOURCE_ATTRIBUTES" $pod }}
{{- range $name, $value := mergeOverwrite $defaults .Values.env }}
- name: {{ $name }}
  value: {{ include "shardline.text" $value | quote }}
{{- end }}
{{- end }}

{{/* Takes the health port. `liveness` does not wait for a group, so neither does the start-up probe. */}}
{{- define "shardline.probes" -}}
startupProbe:
  grpc: {port: {{ . }}, service: liveness}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 300
livenessProbe:
  grpc: {port: {{ . }}, service: liveness}
  periodSeconds: 10
  timeoutSeconds: 5
  terminationGracePeriodSeconds: 5  # What is frozen cannot drain.
readinessProbe:
  grpc: {port: {{ . }}}
  periodSeconds: 2
  timeoutSeconds: 2
{{- end }}

{{/* `helm upgrade --reuse-values` leaves out the defaults that the older chart lacked. */}}
{{- define "shardline.host" -}}
{{ .Values.listenAddress | default "0.0.0.0" }}
{{- end }}

{{- define "shardline.container" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: cache, mountPath: /cache}
  - {name: tmp, mountPath: /tmp}
  {{- range .Values.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* Takes the root with the `rules` of _spread.tpl added. */}}
{{- define "shardline.pod" -}}
# Or a Service named shardline would set SHARDLINE_PORT, which is a flag's variable.
enableServiceLinks: false
# Shardline needs no token, but Linkerd may take the pod's identity from it.
automountServiceAccountToken: {{ eq .Values.mesh.kind "linkerd" }}
terminationGracePeriodSeconds: {{ include "shardline.graceSeconds" . }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext:
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- include "shardline.affinity" . }}
{{- end }}

{{- define "shardline.checkVolumes" -}}
{{- $names := list }}
{{- range .Values.volumes }}
{{- if has .name (concat $names (list "cache" "tmp" "shm")) }}
{{- fail (printf "volumes has the name %s, which is taken (the chart's own are cache, tmp and shm)" .name) }}
{{- end }}
{{- $names = append $names .name }}
{{- end }}
{{- $paths := list "/cache" "/tmp" "/dev/shm" }}
{{- range .Values.volumeMounts }}
{{- if not (has .name $names) }}
{{- fail (printf "volumeMounts names %s, which is not in volumes" .name) }}
{{- else if has (clean .mountPath) $paths }}
{{- fail (printf "volumeMounts has the path %s, which is taken (the chart's own are /cache, /tmp and /dev/shm)" .mountPath) }}
{{- end }}
{{- $paths = append $paths (clean .mountPath) }}
{{- end }}
{{- end }}

{{- define "shardline.volumes" -}}
{{- include "shardline.checkVolumes" . -}}
volumes:
  - name: cache
    {{- .Values.cache | default (dict "emptyDir" dict) | toYaml | nindent 4 }}
  - name: tmp
    emptyDir: {}
  {{- range .Values.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
