# The settings of each replica in compose.fleet.yaml.
host: 0.0.0.0
grpc_port: 8001
metrics_port: 8002
load: on-demand
peers: trtserve
shutdown_delay: 5s # for the proxy to see that it is stopping
