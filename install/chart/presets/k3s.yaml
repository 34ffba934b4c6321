# Untested. k3s from October 2024 on, with its built-in flannel. With another CNI, k3s uses the standard folders.
tested: false
hostPaths:
  cniConf: /var/lib/rancher/k3s/agent/etc/cni/net.d
  cniBin: /var/lib/rancher/k3s/data/cni
  # k3s's portmap is a symlink into a versioned folder here.
  readOnly: [/var/lib/rancher/k3s/data]
