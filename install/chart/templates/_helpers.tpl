{{/* Names are fixed: a node has one CNI chain, so a cluster has one berth, and Helm refuses a second release. */}}

{{- define "berth.labels" -}}
app.kubernetes.io/name: berth
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* `berth-agent status --cluster` and `uninstall --cluster` find the agents by these labels. */}}
{{- define "berth.agentLabels" -}}
app.kubernetes.io/name: berth
app.kubernetes.io/component: agent
{{- end }}

{{/* The name, namespace and labels of an object. Takes the root context and the name. */}}
{{- define "berth.metadata" -}}
name: {{ index . 1 }}
namespace: {{ (first .).Values.namespace.name | quote }}
labels:
  {{- include "berth.labels" (first .) | nindent 2 }}
{{- end }}

{{- define "berth.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end -}}
{{- end }}

{{/* The standard preset, under the chosen one, under the values that are set. */}}
{{- define "berth.platform" -}}
{{- $platform := .Files.Get "presets/standard.yaml" | fromYaml -}}
{{- $_ := mergeOverwrite $platform (.Files.Get (printf "presets/%s.yaml" .Values.preset) | fromYaml) -}}
{{- range $section := list "hostPaths" "apiServer" "seLinuxOptions" -}}
  {{- $merged := get $platform $section | default dict -}}
  {{- range $key, $value := get $.Values $section | default dict -}}
    {{- if $value }}{{ $_ := set $merged $key $value }}{{ end -}}
  {{- end -}}
  {{- $_ := set $platform $section $merged -}}
{{- end -}}
{{ toYaml $platform }}
{{- end }}

{{- define "berth.apiServerEnv" -}}
{{- $api := (include "berth.platform" . | fromYaml).apiServer -}}
{{- if $api.host -}}
- name: KUBERNETES_SERVICE_HOST
  value: {{ $api.host | quote }}
- name: KUBERNETES_SERVICE_PORT
  value: {{ $api.port | int | quote }}
{{- end -}}
{{- end }}

{{/* Which nodes run berth's pods, and how they pull the image. */}}
{{- define "berth.placement" -}}
nodeSelector:
  {{- merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector | toYaml | nindent 2 }}
{{- with .Values.affinity }}
affinity:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ . | quote }}
{{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "berth.config" -}}
{{- $config := pick .Values "mode" "routes" "hostPorts" "startupTaint" -}}
{{- if kindIs "slice" .Values.targets }}{{ $_ := set $config "targets" .Values.targets }}{{ end -}}
{{- with .Values.fabrics }}{{ $_ := set $config "fabrics" . }}{{ end -}}
{{- if .Values.liqo.enabled }}{{ $_ := set $config "liqo" .Values.liqo }}{{ end -}}
{{ toYaml $config }}
{{- end }}

{{/* The namespaces in which the agent watches pods, as a JSON list. */}}
{{- define "berth.watchedNamespaces" -}}
{{- $namespaces := list -}}
{{- if kindIs "slice" .Values.targets -}}
  {{- range .Values.targets }}{{ with .pods }}{{ $namespaces = append $namespaces .namespace }}{{ end }}{{ end -}}
{{- else -}}
  {{- $namespaces = list "kube-system" -}}
{{- end -}}
{{- range .Values.fabrics }}{{ $namespaces = append $namespaces .gateway.namespace }}{{ end -}}
{{ $namespaces | uniq | toJson }}
{{- end }}

{{/* A binding of a role to the service account of the same name. Takes root, kind, name and, optionally, namespace and annotations. */}}
{{- define "berth.binding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels:
    {{- include "berth.labels" .root | nindent 4 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ .kind }}
  name: {{ .name }}
subjects:
  - kind: ServiceAccount
    name: {{ .account | default .name }}
    namespace: {{ .root.Values.namespace.name | quote }}
{{- end }}
