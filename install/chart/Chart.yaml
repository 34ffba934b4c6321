apiVersion: v2
name: berth
description: A chained CNI plugin and node agent that keep pod networking right whatever order things start in
type: application
version: 0.1.0
appVersion: 0.1.0
# ValidatingAdmissionPolicy, and the node's name in service account tokens.
kubeVersion: ">=1.30.0-0"
keywords: [cni, hostport, portmap, networking]
