# Untested. RKE 1: Docker through cri-dockerd.
tested: false
hostPaths:
  netns: /var/run/docker/netns
