# A host-network workload that starts only once its node has a proven path to the target `gateway`.
# No CNI runs for such a pod, so berth's plugin cannot hold it. The chart needs a target of that name:
#
#   targets:
#     - {name: gateway, pods: {namespace: vpn, selector: app=gateway}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tunnel
spec:
  selector:
    matchLabels: {app: tunnel}
  template:
    metadata:
      labels: {app: tunnel}
    spec:
      hostNetwork: true
      initContainers:
        # Asks the node's agent on 127.0.0.1:19780. When the time is up it fails with the reason, and kubelet
        # starts it again. Init containers run again after a reboot too.
        - name: wait-for-path
          image: localhost/berth:0.1.0
          args: [wait, --target=gateway, --timeout=5m]
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      containers:
        - name: main
          image: registry.example/your-workload
