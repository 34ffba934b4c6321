# Written by `make manifest` from the chart. Before deleting it, run `berth-agent uninstall --cluster`.
---
# Source: berth/templates/namespace.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: "berth-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/version: "0.1.0"
    # Only this level admits the host's network and folders. The pods are not privileged.
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/warn: privileged
---
# Source: berth/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: berth-agent
  namespace: "berth-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/version: "0.1.0"
---
# Source: berth/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-agent
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/version: "0.1.0"
rules:
  # Its own Node, for the mode label. RBAC cannot say "its own"; the admission policy does, for writes.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # The BerthReady condition and the berth.cni/ annotations.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # Removing the start-up taint.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
# Source: berth/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth-agent
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: berth-agent
subjects:
  - kind: ServiceAccount
    name: berth-agent
    namespace: "berth-system"
---
# Source: berth/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: berth-agent
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/version: "0.1.0"
rules:
  # The addresses of the target pods.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
# Source: berth/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: berth-agent
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: berth-agent
subjects:
  - kind: ServiceAccount
    name: berth-agent
    namespace: "berth-system"
---
# Source: berth/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: berth-agent
  namespace: "berth-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/component: agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: berth
      app.kubernetes.io/component: agent
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
    type: RollingUpdate
  template:
    metadata:
      labels:
        app.kubernetes.io/component: agent
        app.kubernetes.io/name: berth
      annotations:
        berth.cni/config: |-
          hostPorts: false
          mode: manage
          routes: []
          startupTaint: berth.cni/not-ready
        berth.cni/mode: manage
        berth.cni/startup-taint: berth.cni/not-ready
    spec:
      serviceAccountName: berth-agent
      # The node's network is the agent's subject, and the pod must start before any CNI works.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      # Stopping cleans up nothing, so there is little to wait for.
      terminationGracePeriodSeconds: 5
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: liqo.io/type
                operator: NotIn
                values:
                - virtual-node
              - key: type
                operator: NotIn
                values:
                - virtual-kubelet
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
      priorityClassName: "system-node-critical"
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          image: "localhost/berth:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --config=/etc/berth/config.yaml
            - --cni-conf-dir=/etc/cni/net.d
            - --cni-bin-dir=/opt/cni/bin
            - --cni-cache-dir=/var/lib/cni
            - --log-level=info
            - --log-format=text
          env:
            - name: BERTH_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # In the environment, so that `kubectl exec ... berth-agent status` finds the agent too.
            - name: BERTH_LISTEN
              value: "127.0.0.1:19780"
          ports:
            - name: http
              containerPort: 19780
          livenessProbe:
            httpGet: {host: "127.0.0.1", port: http, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # Ready when the node is as its mode asks: managed, observed or handed back.
          readinessProbe:
            httpGet: {host: "127.0.0.1", port: http, path: "/readyz?rollout"}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            privileged: false
            runAsUser: 0
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add:
                - NET_ADMIN # links, routes, nftables and conntrack
                - NET_RAW # ICMP probes, and iptables-legacy
                - NET_BROADCAST # hearing of route changes in pods, without holding their namespaces open
                - SYS_ADMIN # entering a pod's network namespace; mounting /proc/sys/net in this container
                - DAC_OVERRIDE # CNI folders that root does not own, as under Kubespray
            appArmorProfile:
              type: Unconfined
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - {name: config, mountPath: /etc/berth, readOnly: true}
            - {name: memory, mountPath: /var/cache/berth}
            - {name: tmp, mountPath: /tmp}
            - {name: records, mountPath: /run/berth}
            - {name: cni-conf, mountPath: "/etc/cni/net.d"}
            - {name: cni-bin, mountPath: "/opt/cni/bin"}
            - {name: cni-cache, mountPath: "/var/lib/cni", readOnly: true}
            - {name: netns, mountPath: "/var/run/netns", readOnly: true, mountPropagation: HostToContainer}
            - {name: flannel, mountPath: /run/flannel, readOnly: true}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: sysctls, mountPath: /host/proc/sys/net}
      volumes:
        # Part of the pod, so new values arrive only with the rollout. An old pod would reread a ConfigMap on restart.
        - name: config
          downwardAPI:
            items:
              - path: config.yaml
                fieldRef: {fieldPath: "metadata.annotations['berth.cni/config']"}
        # The Node's mode label as last seen, for a restart while the API server is down.
        - name: memory
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        # Pod records and the node lock, shared with the plugin; sources.json.
        - name: records
          hostPath: {path: /run/berth, type: DirectoryOrCreate}
        # The chain, 01-berth.conflist.
        - name: cni-conf
          hostPath: {path: "/etc/cni/net.d", type: DirectoryOrCreate}
        # The plugin goes here. portmap is run from here to hand pods back.
        - name: cni-bin
          hostPath: {path: "/opt/cni/bin", type: DirectoryOrCreate}
        # The runtime's results, from which pods that started without berth are adopted.
        - name: cni-cache
          hostPath: {path: "/var/lib/cni", type: DirectoryOrCreate}
        # Pods' network namespaces, to mend their routes. Absent until the first pod starts.
        - name: netns
          hostPath: {path: "/var/run/netns", type: DirectoryOrCreate}
        # subnet.env, flannel's sign that it is ready.
        - name: flannel
          hostPath: {path: /run/flannel, type: DirectoryOrCreate}
        # Taking turns with the node's other iptables users.
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        # Network sysctls, which are read-only in an unprivileged container's own /proc.
        - name: sysctls
          hostPath: {path: /proc/sys/net, type: Directory}
---
# Source: berth/templates/policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: berth-nodes
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/version: "0.1.0"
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
      expression: request.userInfo.username in ['system:serviceaccount:berth-system:berth-agent', 'system:serviceaccount:berth-system:berth-uninstall']
  variables:
    - name: uninstalling
      expression: request.userInfo.username == 'system:serviceaccount:berth-system:berth-uninstall'
    # As plain maps, so that fields which Kubernetes adds later are covered too.
    - name: both
      expression: "[dyn(object), dyn(oldObject)]"
  validations:
    - message: a berth agent may change only the Node that it runs on
      reason: Forbidden
      expression: variables.uninstalling || object.metadata.name == request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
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
        object.spec.?taints.orValue([]) == oldObject.spec.?taints.orValue([]).filter(taint, taint.key != 'berth.cni/not-ready')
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
# Source: berth/templates/policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: berth-events
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/version: "0.1.0"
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
      expression: request.userInfo.username == 'system:serviceaccount:berth-system:berth-agent'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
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
---
# Source: berth/templates/policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: berth-nodes
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: berth-nodes
  validationActions: [Deny]
---
# Source: berth/templates/policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: berth-events
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: berth-events
  validationActions: [Deny]
