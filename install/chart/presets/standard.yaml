# kubeadm, and any node with the runtimes' default folders. The other presets change only what differs.
tested: true
hostPaths:
  cniConf: /etc/cni/net.d
  cniBin: /opt/cni/bin
  cniCache: /var/lib/cni
  netns: /var/run/netns
apiServer:
  port: 6443
