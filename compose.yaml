# docker compose up, then http://127.0.0.1:3000. See docs/operations/deployment.md.
name: trtserve

services:
  trtserve:
    image: trtserve:cpu
    build: {context: ., target: cpu}
    pull_policy: build # no registry has it
    environment: # passed on, where they are set
      TRTSERVE_MEMORY_BUDGET:
      TRTSERVE_LOAD:
      HF_TOKEN:
      # It has no keys, so it answers only to these names, and not to a web page's.
      TRTSERVE_ALLOWED_HOSTS: trtserve,trtserve-trtserve-1,host.docker.internal,${TRTSERVE_ALLOWED_HOSTS:-}
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8001:8001
      - 127.0.0.1:8002:8002
    volumes:
      - type: bind
        source: ${TRTSERVE_MODELS:-./engines}
        target: /models
        read_only: true
        bind: {create_host_path: false}
      - cache:/cache
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Only a new process recovers from a lost device, so the server exits after one.
    restart: unless-stopped
    stop_grace_period: 40s # accepted requests have 30

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.3.1
    environment:
      # Grafana passes over an empty variable, so an empty password would leave its own, `admin`.
      # grafana.ini therefore makes no admin, and only a password undoes that.
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_ADMIN_PASSWORD:-}
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: ${GRAFANA_ADMIN_PASSWORD:+false}
    ports:
      - 127.0.0.1:3000:3000
    # No volume for its database, which would keep the first password whatever was given later.
    volumes:
      - ./deploy/grafana/grafana.ini:/etc/grafana/grafana.ini:ro
      - ./deploy/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  cache:
  prometheus:
