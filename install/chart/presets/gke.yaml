# Untested. GKE Standard. Autopilot admits no host-network pod.
tested: false
hostPaths:
  cniBin: /home/kubernetes/bin
# GKE admits system-node-critical pods outside kube-system only under a quota for them.
criticalPodQuota: true
