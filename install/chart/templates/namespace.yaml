{{- if and .Values.namespace.create (ne .Values.namespace.name .Release.Namespace) }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ .Values.namespace.name | quote }}
  labels:
    {{- include "berth.labels" . | nindent 4 }}
    # Only this level admits the host's network and folders. The pods are not privileged.
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/warn: privileged
{{- end }}
{{- if and (include "berth.platform" . | fromYaml).criticalPodQuota .Values.priorityClassName }}
---
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "berth.metadata" (list . "berth-critical-pods") | nindent 2 }}
spec:
  hard:
    pods: "100000"
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [{{ .Values.priorityClassName | quote }}]
{{- end }}
