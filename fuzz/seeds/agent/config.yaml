mode: observe
hostPorts: true
startupTaint: ""
liqo: {enabled: true, probe: icmp}
targets:
  - name: gateway
    address: 10.244.1.7
    probe: tcp:8083
  - {name: vpn, pods: &vpn {namespace: vpn, selector: app=gateway}}
routes:
  - &route {dst: 10.71.0.0/16, mtu: 1340}
  - {<<: *route, dst: "fd71::/48"}
