# manage: join the CNI chain and heal. observe: change nothing on the node, and report. remove: hand back and verify.
# The Node label berth.cni/mode overrides this for one node.
mode: manage

# Fills in hostPaths, apiServer and seLinuxOptions for a distribution: standard, k3s, rke, rke2-selinux, eks, gke or
# talos. Values that you set win over the preset's. Only standard is tested.
preset: standard

# Destinations whose path and source address every node proves. null: the cluster's DNS pods, on tcp:53.
# The agent may list pods only in the namespaces named here, which must exist.
#   - {name: gateway, pods: {namespace: vpn, selector: app=gateway}, probe: "tcp:8083"}
#   - {name: storage, address: 10.244.1.7}
targets: null

# Routes to add in every pod, such as {dst: 10.71.0.0/16, mtu: 1340}.
routes: []

# Remote networks that pods and nodes reach through a gateway pod, whose namespace must exist. See docs/fabric.md.
#   - {name: milan, gateway: {namespace: vpn, selector: app=gateway}, cidrs: [10.71.0.0/16]}
fabrics: []

# Serve hostPorts even where the primary's chain has no portmap.
hostPorts: false

# Look after the tunnels of Liqo 1.0 or later. The agents may then list pods in every namespace, read Liqo's network
# objects, and patch the status of their own InternalNode.
liqo:
  enabled: false
  # How the path to a gateway pod is proven: icmp, or tcp:PORT where a network policy drops ICMP.
  probe: icmp

# The key of a taint that the agent removes once its node is ready. It never adds one. "": leave taints alone.
startupTaint: berth.cni/not-ready

# Where the agents run. The chart creates this namespace and labels it for Pod Security Admission, unless create is
# false or it is the release's own namespace.
namespace:
  name: berth-system
  create: true

image:
  # The default is the name in the archive that `make image` writes.
  repository: localhost/berth
  # Default: the chart's appVersion.
  tag: ""
  # sha256:..., used in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Folders on the node, each mounted at the same path. Empty: the preset's.
hostPaths:
  # The runtime's CNI config folder. Standard: /etc/cni/net.d
  cniConf: ""
  # The runtime's CNI binary folder. Standard: /opt/cni/bin
  cniBin: ""
  # The runtime's cache of CNI results. Standard: /var/lib/cni
  cniCache: ""
  # Where the runtime mounts pods' network namespaces. Standard: /var/run/netns
  netns: ""
  # More folders to mount read-only, which must exist: the one that a portmap symlink points into, or that of a
  # flannel subnetFile outside /run/flannel.
  readOnly: []

# The API server's own address, for nodes where the `kubernetes` Service works only once the CNI does.
apiServer:
  host: ""
  # Default: 6443
  port: null

# /healthz, /readyz, /status and /metrics, on the node's own network and without authentication.
listen:
  # Empty: 127.0.0.1, or 0.0.0.0 when podMonitor is enabled.
  address: ""
  port: 19780

log:
  # error, warn, info or debug
  level: info
  # text or json
  format: text

resources:
  requests:
    cpu: 10m
    memory: 32Mi

nodeSelector: {}
# Virtual nodes have no kernel to look after.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: liqo.io/type, operator: NotIn, values: [virtual-node]}
            - {key: type, operator: NotIn, values: [virtual-kubelet]}
            - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
# The agent must start on a node that is not ready, whatever its taints.
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxUnavailable: 10%
podAnnotations: {}
podLabels: {}

# On a node that enforces SELinux, {type: spc_t} lets the agent write the CNI folders.
seLinuxOptions: {}
# The runtimes' default profile forbids writes under /proc/sys/net, which portmap needs when pods are handed back.
appArmorProfile:
  type: Unconfined
seccompProfile:
  type: RuntimeDefault

admissionPolicy:
  # Confine each agent to berth's own annotations, condition and taint on its own Node. RBAC alone cannot.
  enabled: true

# The Job through which `helm uninstall` hands every node back.
uninstall:
  # How long to wait for the nodes. The Job gets 90 s more; keep the sum under Helm's --timeout, 5m by default.
  timeoutSeconds: 180
  # Go on past nodes that are down or fail, and print what was left where.
  force: false
  # Not every taint, or the Job could be placed on a dead node. startupTaint is added.
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
    - {key: node.kubernetes.io/network-unavailable, operator: Exists}
    # A live node whose CNI is broken. A dead one is `unreachable`.
    - {key: node.kubernetes.io/not-ready, operator: Exists}
    - {key: CriticalAddonsOnly, operator: Exists}

# For the Prometheus Operator.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# The Grafana dashboard, as a ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
