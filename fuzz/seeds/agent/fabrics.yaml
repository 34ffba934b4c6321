fabrics:
- {name: a, gateway: &g {namespace: v, selector: a=b}, cidrs: [10.71.0.0/16, fd71::/48]}
- {name: b, gateway: *g, cidrs: [10.72.0.0/16]}
