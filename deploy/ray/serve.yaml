# . deploy/ray/safe.env && serve run deploy/ray/serve.yaml
# docs/operations/ray.md has the arguments.
http_options:
  host: 127.0.0.1 # Ray's default in a config is every address. Give api_keys before you open it.
  port: 8000

logging_config:
  enable_access_log: false # or the proxy writes a line for each request

applications:
  - name: trtserve
    import_path: trtserve.ray_serve:build
    route_prefix: /
    args:
      sources: [engines] # on a cluster, an absolute path that every node has
      replicas: 2
      gpus: 0 # for each replica
      memory_budget: 1GiB # for each replica
