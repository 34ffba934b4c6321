# Untested. Talos Linux, reaching the API server through KubePrism.
tested: false
apiServer:
  host: localhost
  port: 7445
