"""Several engines behind one port, on Ray Serve.

    client -> Ray's HTTP proxy -> ingress -> Ray's router -> replica (the usual application)

Ray reads its settings as it is imported, so `cluster` must set them first. Only `ingress`,
`relay`, `replica`, `router` and `deployment` import Ray at the top.
"""
