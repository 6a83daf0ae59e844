# prometheus.yml, for the replicas of compose.fleet.yaml.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: trtserve
    dns_sd_configs:
      - {names: [trtserve], type: A, port: 8002, refresh_interval: 5s}
