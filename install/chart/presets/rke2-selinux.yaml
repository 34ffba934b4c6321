# Untested. RKE2 on nodes that enforce SELinux. Without SELinux, RKE2 needs no preset.
tested: false
seLinuxOptions:
  type: spc_t
