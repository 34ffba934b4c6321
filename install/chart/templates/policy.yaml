{{- if .Values.admissionPolicy.enabled }}
{{- $agent := printf "system:serviceaccount:%s:berth-agent" .Values.namespace.name }}
{{- $uninstaller := printf "system:serviceaccount:%s:berth-uninstall" .Values.namespace.name }}
{{- $ownNode := "request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: berth-nodes
  labels:
    {{- include "berth.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes, nodes/status]
  matchConditions:
    - name: from-berth
      expression: request.userInfo.username in ['{{ $agent }}', '{{ $uninstaller }}']
  variables:
    - name: uninstalling
      expression: request.userInfo.username == '{{ $uninstaller }}'
    # As plain maps, so that fields which Kubernetes adds later are covered too.
    - name: both
      expression: "[dyn(object), dyn(oldObject)]"
  validations:
    - message: a berth agent may change only the Node that it runs on
      reason: Forbidden
      expression: variables.uninstalling || object.metadata.name == {{ $ownNode }}
    - message: berth may change only annotations under berth.cni/
      reason: Forbidden
      expression: >-
        variables.both.all(node, node.metadata.?annotations.orValue({}).all(key,
          key.startsWith('berth.cni/') || object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key]))
    - message: berth may not change labels
      reason: Forbidden
      expression: >-
        variables.both.all(node, node.metadata.?labels.orValue({}).all(key,
          (variables.uninstalling && key == 'berth.cni/mode') ||
          object.metadata.?labels[?key] == oldObject.metadata.?labels[?key]))
    - message: berth may not change finalizers or owners
      reason: Forbidden
      expression: >-
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
    - message: berth may only remove its start-up taint
      reason: Forbidden
      expression: >-
        object.spec.?taints == oldObject.spec.?taints ||
        object.spec.?taints.orValue([]) == oldObject.spec.?taints.orValue([]).filter(taint, taint.key != '{{ .Values.startupTaint }}')
    - message: berth may change only the BerthReady condition
      reason: Forbidden
      expression: >-
        variables.both.all(node, node.status.?conditions.orValue([]).all(condition,
          condition.type == 'BerthReady' || variables.both.all(other, condition in other.status.?conditions.orValue([]))))
    - message: berth may not change the rest of a Node's spec or status
      reason: Forbidden
      expression: >-
        variables.both.all(node,
          node.spec.all(field, field == 'taints' || variables.both.all(other, other.spec[?field] == node.spec[?field])) &&
          node.status.all(field, field == 'conditions' || variables.both.all(other, other.status[?field] == node.status[?field])))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: berth-events
  labels:
    {{- include "berth.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [events]
  matchConditions:
    - name: from-berth
      expression: request.userInfo.username == '{{ $agent }}'
  variables:
    - name: node
      expression: {{ $ownNode }}
    # Untyped, or it would also be checked against events.k8s.io, whose fields have other names.
    - name: event
      expression: dyn(object)
  validations:
    - message: a berth agent may report only in its own name, about its Node or a Pod
      reason: Forbidden
      expression: >-
        variables.event.?source.?component.orValue('') == 'berth-agent' &&
        variables.event.source.?host.orValue('?') == variables.node &&
        variables.event.?reportingComponent.orValue('') in ['', 'berth-agent'] &&
        (variables.event.involvedObject.kind == 'Pod' ||
          (variables.event.involvedObject.kind == 'Node' && variables.event.involvedObject.name == variables.node))
{{- $policies := list "berth-nodes" "berth-events" }}
{{- if .Values.liqo.enabled }}
{{- $policies = append $policies "berth-liqo" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: berth-liqo
  labels:
    {{- include "berth.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [networking.liqo.io]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [internalnodes/status]
  matchConditions:
    - name: from-berth
      expression: request.userInfo.username == '{{ $agent }}'
  validations:
    - message: a berth agent may change only the InternalNode of the Node that it runs on
      reason: Forbidden
      expression: request.name == {{ $ownNode }}
{{- end }}
{{- range $policies }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
  labels:
    {{- include "berth.labels" $ | nindent 4 }}
spec:
  policyName: {{ . }}
  validationActions: [Deny]
{{- end }}
{{- end }}
