{{- /* These exist only while `helm uninstall` runs. A failure stops it with the agents still in place. */}}
{{- $hook := dict "helm.sh/hook" "pre-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "berth.metadata" (list . "berth-uninstall") | nindent 2 }}
  annotations:
    {{- toYaml $hook | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-uninstall
  labels:
    {{- include "berth.labels" . | nindent 4 }}
  annotations:
    {{- toYaml $hook | nindent 4 }}
rules:
  # Setting the mode label, then taking berth's label, annotations, condition and taint off each Node.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, patch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
---
{{ include "berth.binding" (dict "root" . "kind" "ClusterRole" "name" "berth-uninstall" "annotations" $hook) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "berth.metadata" (list . "berth-uninstall") | nindent 2 }}
  annotations:
    {{- toYaml $hook | nindent 4 }}
rules:
  # The agents stop before the label goes, or they would install berth again.
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list{{ if .Values.uninstall.force }}, delete{{ end }}]
---
{{ include "berth.binding" (dict "root" . "kind" "Role" "name" "berth-uninstall" "namespace" .Values.namespace.name "annotations" $hook) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "berth.metadata" (list . "berth-uninstall") | nindent 2 }}
  annotations:
    {{- toYaml $hook | nindent 4 }}
    helm.sh/hook-weight: "1"
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  backoffLimit: 0
  # A Job that could not start must not remove berth after Helm gave up. The agents get 60 s of this to stop.
  activeDeadlineSeconds: {{ add .Values.uninstall.timeoutSeconds 90 }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: berth
        app.kubernetes.io/component: uninstall
    spec:
      serviceAccountName: berth-uninstall
      restartPolicy: Never
      # It must not depend on the chain that it takes apart.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      {{- include "berth.placement" . | nindent 6 }}
      {{- $tolerations := .Values.uninstall.tolerations | default list }}
      {{- with .Values.startupTaint }}
      {{- $tolerations = append $tolerations (dict "key" . "operator" "Exists") }}
      {{- end }}
      tolerations:
        {{- toYaml $tolerations | nindent 8 }}
      containers:
        - name: uninstall
          image: {{ include "berth.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - uninstall
            - --cluster
            - --namespace={{ .Values.namespace.name }}
            - --timeout={{ .Values.uninstall.timeoutSeconds }}s
            {{- if .Values.uninstall.force }}
            - --force
            {{- end }}
          {{- with include "berth.apiServerEnv" . }}
          env:
            {{- . | nindent 12 }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
