# docker compose -f compose.yaml -f compose.fleet.yaml up. See docs/operations/fleet.md.
services:
  trtserve:
    scale: 3
    ports: !reset []
    environment:
      TRTSERVE_CONFIG: /etc/trtserve/replica.yaml
      # They share one machine, and by default each would take most of it.
      TRTSERVE_MEMORY_BUDGET: ${TRTSERVE_MEMORY_BUDGET:-20%}
      TRTSERVE_ALLOWED_HOSTS: proxy,trtserve,host.docker.internal,${TRTSERVE_ALLOWED_HOSTS:-}
    volumes:
      - ./deploy/docker/replica.yaml:/etc/trtserve/replica.yaml:ro

  proxy:
    image: haproxy:3.0
    environment:
      BIND: 0.0.0.0
      REPLICAS: trtserve
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8001:8001
    volumes:
      - ./deploy/kubernetes/fleet/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    depends_on: [trtserve]
    restart: unless-stopped
    stop_grace_period: 40s

  prometheus:
    command: [--config.file=/etc/prometheus/fleet.yml, --storage.tsdb.path=/prometheus]
