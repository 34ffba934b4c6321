apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "berth.metadata" (list . "berth-agent") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-agent
  labels:
    {{- include "berth.labels" . | nindent 4 }}
rules:
  # Its own Node, for the mode label. RBAC cannot say "its own"; the admission policy does, for writes.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # The BerthReady condition and the berth.cni/ annotations.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  {{- if .Values.startupTaint }}
  # Removing the start-up taint.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  {{- end }}
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- if .Values.fabrics }}
  # The ranges that a fabric may not overlap.
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
  - apiGroups: [crd.projectcalico.org]
    resources: [ippools]
    verbs: [list, watch]
  {{- end }}
  {{- if .Values.liqo.enabled }}
  # Liqo's gateways. Each peering makes a namespace of its own for one.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [networking.liqo.io]
    resources: [internalnodes, internalfabrics, genevetunnels]
    verbs: [list, watch]
  # The node's source addresses.
  - apiGroups: [networking.liqo.io]
    resources: [internalnodes/status]
    verbs: [patch]
  {{- end }}
---
{{ include "berth.binding" (dict "root" . "kind" "ClusterRole" "name" "berth-agent") }}
{{- if .Values.fabrics }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: berth-agent-endpoints
  namespace: default
  labels:
    {{- include "berth.labels" . | nindent 4 }}
rules:
  # The API server's addresses, which a fabric may not take.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [kubernetes]
    verbs: [list, watch]
---
{{ include "berth.binding" (dict "root" . "kind" "Role" "name" "berth-agent-endpoints" "account" "berth-agent" "namespace" "default") }}
{{- end }}
{{- range include "berth.watchedNamespaces" . | fromJsonArray }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: berth-agent
  namespace: {{ . | quote }}
  labels:
    {{- include "berth.labels" $ | nindent 4 }}
rules:
  # The addresses of the target pods.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
{{ include "berth.binding" (dict "root" $ "kind" "Role" "name" "berth-agent" "namespace" .) }}
{{- end }}
