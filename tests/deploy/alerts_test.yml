# For `promtool test rules`. Each case lists every alert that is firing, so it also shows that no
# other is. An instance's name says what it stands for; those that start with "near" must not fire.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy on-demand server, at its budget and evicting now and then
    interval: 1m
    input_series:
      - &up {series: 'up{job="trtserve"}', values: 1x120}
      - {series: 'process_start_time_seconds{job="trtserve"}', values: 0x120}
      - {series: 'trtserve_device_memory_budget_bytes{device="cuda:0"}', values: 8e9x120}
      - {series: 'trtserve_device_memory_committed_bytes{device="cuda:0"}', values: 7.99e9x120}
      - {series: 'trtserve_device_memory_observed_bytes{device="cuda:0"}', values: 8.6e9x120}
      - {series: 'trtserve_memory_waits_total{device="cuda:0"}', values: 0+3x120}
      - {series: 'trtserve_memory_refusals_total{device="cuda:0"}', values: 0x120}
      - {series: 'trtserve_runs_total{device="cuda:0", model="hot"}', values: 0+600x120}
      - {series: 'trtserve_requests_total{model="hot", outcome="success"}', values: 0+600x120}
      - {series: 'trtserve_requests_total{model="hot", outcome="invalid"}', values: 0+30x120}
      - {series: 'trtserve_requests_total{model="hot", outcome="rejected"}', values: 0x60 1x59}
      - {series: 'trtserve_requests_total{model="a", outcome="success"}', values: 0+1x120}
      - {series: 'trtserve_requests_total{model="b", outcome="success"}', values: 0+1x120}
      - {series: 'trtserve_model_evictions_total{model="a"}', values: 0+1x120}
      - {series: 'trtserve_model_evictions_total{model="b"}', values: 0+1x120}
      - {series: 'trtserve_requests_total{model="hot", outcome="error"}', values: 0x60 1x59}
      - {series: 'trtserve_process_restarts_total{model="a"}', values: 0x60 1x59}
      - {series: 'trtserve_sequences_waiting{model="b"}', values: 0x120}
      - {series: 'trtserve_server_restarts_total{job="trtserve", process="core"}', values: 0x120}
      - {series: 'trtserve_server_restarts_total{job="trtserve", process="worker-0"}', values: 0x120}
    promql_expr_test:
      - {expr: "count_over_time(ALERTS[2h])", eval_time: 2h, exp_samples: []}

  - name: waits for memory
    interval: 1m
    input_series:
      - *up
      - {series: 'trtserve_memory_waits_total{instance="tight", device="cuda:0"}', values: 0+11x30}
      - {series: 'trtserve_runs_total{instance="tight", device="cuda:0", model="a"}', values: 0+100x30}
      - {series: 'trtserve_runs_total{instance="tight", device="cuda:1", model="a"}', values: 0+900x30}
      - {series: 'trtserve_memory_waits_total{instance="near-share", device="cpu"}', values: 0+9x30}
      - {series: 'trtserve_runs_total{instance="near-share", device="cpu", model="a"}', values: 0+50x30}
      - {series: 'trtserve_runs_total{instance="near-share", device="cpu", model="b"}', values: 0+50x30}
      - {series: 'trtserve_memory_waits_total{instance="near-few", device="cpu"}', values: 0+1.9x30}
      - {series: 'trtserve_runs_total{instance="near-few", device="cpu", model="a"}', values: 0+2x30}
      - {series: 'trtserve_memory_waits_total{instance="near-burst", device="cpu"}', values: 0x16 500x13}
      - {series: 'trtserve_runs_total{instance="near-burst", device="cpu", model="a"}', values: 0+100x30}
    promql_expr_test:
      - expr: &firing group by (alertname, instance, device) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TrtserveMemoryWaits", instance="tight", device="cuda:0"}', value: 1}

  - name: refusals for memory
    interval: 1m
    input_series:
      - *up
      - {series: 'trtserve_memory_refusals_total{instance="once", device="cpu"}', values: 0x12 1x17}
      - {series: 'process_start_time_seconds{instance="once"}', values: 0x30}
      - {series: 'trtserve_memory_refusals_total{instance="at-start", device="cpu"}', values: _x15 1x14}
      - {series: 'process_start_time_seconds{instance="at-start"}', values: _x15 890x14}
      - {series: 'trtserve_memory_refusals_total{instance="near-past", device="cpu"}', values: 0x8 1x21}
      - {series: 'process_start_time_seconds{instance="near-past"}', values: 0x30}
      - {series: 'trtserve_memory_refusals_total{instance="near-new", device="cpu"}', values: _x15 0x14}
      - {series: 'process_start_time_seconds{instance="near-new"}', values: _x15 890x14}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TrtserveMemoryRefusals", instance="once", device="cpu"}', value: 1}
          - {labels: '{alertname="TrtserveMemoryRefusals", instance="at-start", device="cpu"}', value: 1}

  # With 10 GB committed, a GPU is allowed 1.57 GB more, and the CPU 1.27 GB.
  - name: memory outside the ledger
    interval: 1m
    input_series:
      - *up
      - {series: 'trtserve_device_memory_committed_bytes{instance="gpu", device="cuda:0"}', values: 10e9x30}
      - {series: 'trtserve_device_memory_observed_bytes{instance="gpu", device="cuda:0"}', values: 11.6e9x30}
      - {series: 'trtserve_device_memory_committed_bytes{instance="host", device="cpu"}', values: 10e9x30}
      - {series: 'trtserve_device_memory_observed_bytes{instance="host", device="cpu"}', values: 11.3e9x30}
      - {series: 'trtserve_device_memory_committed_bytes{instance="near-gpu", device="cuda:0"}', values: 10e9x30}
      - {series: 'trtserve_device_memory_observed_bytes{instance="near-gpu", device="cuda:0"}', values: 11.5e9x30}
      - {series: 'trtserve_device_memory_committed_bytes{instance="near-host", device="cpu"}', values: 10e9x30}
      - {series: 'trtserve_device_memory_observed_bytes{instance="near-host", device="cpu"}', values: 11.2e9x30}
      - {series: 'trtserve_device_memory_committed_bytes{instance="near-brief", device="cpu"}', values: 1e9x30}
      - {series: 'trtserve_device_memory_observed_bytes{instance="near-brief", device="cpu"}', values: 1e9x6 3e9x23}
      # Its GPU has no observed figure, as in a container, and its CPU's includes CUDA's libraries.
      - {series: 'trtserve_device_memory_committed_bytes{instance="near-both", device="cuda:0"}', values: 10e9x30}
      - {series: 'trtserve_device_memory_committed_bytes{instance="near-both", device="cpu"}', values: 1e9x30}
      - {series: 'trtserve_device_memory_observed_bytes{instance="near-both", device="cpu"}', values: 3e9x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TrtserveMemoryOutsideLedger", instance="gpu", device="cuda:0"}', value: 1}
          - {labels: '{alertname="TrtserveMemoryOutsideLedger", instance="host", device="cpu"}', value: 1}

  - name: eviction thrash
    interval: 1m
    input_series:
      - *up
      - {series: 'trtserve_model_evictions_total{instance="many", model="a"}', values: 0+1.9x30}
      - {series: 'trtserve_model_evictions_total{instance="many", model="b"}', values: 0+1.9x30}
      - {series: 'trtserve_model_evictions_total{instance="many", model="c"}', values: 0+1.9x30}
      - {series: 'trtserve_model_evictions_total{instance="many", model="d"}', values: 0+1.9x30}
      - {series: 'trtserve_requests_total{instance="many", model="a", outcome="success"}', values: 0+70x30}
      - {series: 'trtserve_model_evictions_total{instance="near-share", model="a"}', values: 0+1.9x30}
      - {series: 'trtserve_model_evictions_total{instance="near-share", model="b"}', values: 0+1.9x30}
      - {series: 'trtserve_model_evictions_total{instance="near-share", model="c"}', values: 0+1.9x30}
      - {series: 'trtserve_model_evictions_total{instance="near-share", model="d"}', values: 0+1.9x30}
      - {series: 'trtserve_requests_total{instance="near-share", model="a", outcome="success"}', values: 0+80x30}
      - {series: 'trtserve_model_evictions_total{instance="pair", model="a"}', values: 0+3.1x30}
      - {series: 'trtserve_model_evictions_total{instance="pair", model="b"}', values: 0+3.1x30}
      - {series: 'trtserve_requests_total{instance="pair", model="hot", outcome="success"}', values: 0+60000x30}
      - {series: 'trtserve_model_evictions_total{instance="near-few", model="a"}', values: 0+5.9x30}
      - {series: 'trtserve_requests_total{instance="near-few", model="a", outcome="success"}', values: 0+6x30}
      - {series: 'trtserve_model_evictions_total{instance="near-burst", model="a"}', values: 0x16 200x13}
      - {series: 'trtserve_requests_total{instance="near-burst", model="a", outcome="success"}', values: 0x16 200x13}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TrtserveEvictionThrash", instance="many"}', value: 1}
          - {labels: '{alertname="TrtserveEvictionThrash", instance="pair"}', value: 1}

  - name: shedding
    interval: 1m
    input_series:
      - *up
      - {series: 'trtserve_requests_total{instance="full", model="a", outcome="success"}', values: 0+989x30}
      - {series: 'trtserve_requests_total{instance="full", model="a", outcome="rejected"}', values: 0+6x30}
      - {series: 'trtserve_requests_total{instance="full", model="b", outcome="timeout"}', values: 0+5x30}
      - {series: 'trtserve_requests_total{instance="near-share", model="a", outcome="success"}', values: 0+791x30}
      - {series: 'trtserve_requests_total{instance="near-share", model="a", outcome="rejected"}', values: 0+9x30}
      - {series: 'trtserve_requests_total{instance="near-share", model="a", outcome="invalid"}', values: 0+100x30}
      - {series: 'trtserve_requests_total{instance="near-share", model="a", outcome="cancelled"}', values: 0+100x30}
      - {series: 'trtserve_requests_total{instance="near-burst", model="a", outcome="success"}', values: 0+100x30}
      - {series: 'trtserve_requests_total{instance="near-burst", model="a", outcome="rejected"}', values: 0x19 900x10}
      - {series: 'trtserve_requests_total{instance="near-idle", model="a", outcome="rejected"}', values: 7x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TrtserveShedding", instance="full"}', value: 1}

  - name: errors, of which only the cause is named
    interval: 1m
    input_series:
      - *up
      - {series: 'trtserve_requests_total{instance="step", model="a", outcome="success"}', values: 0+94x30}
      - {series: 'trtserve_requests_total{instance="step", model="a", outcome="error"}', values: 0+6x30}
      - {series: 'trtserve_requests_total{instance="step", model="chain", outcome="error"}', values: 0+6x30}
      - {series: 'trtserve_step_duration_seconds_count{instance="step", model="chain", step="0", step_model="a"}', values: 0+94x30}
      - {series: 'trtserve_step_duration_seconds_count{instance="step", model="chain", step="1", step_model="b"}', values: 0+94x30}
      # Its step is sound here, whatever it does on the other server.
      - {series: 'trtserve_requests_total{instance="own", model="a", outcome="success"}', values: 0+100x30}
      - {series: 'trtserve_requests_total{instance="own", model="chain", outcome="error"}', values: 0+100x30}
      - {series: 'trtserve_step_duration_seconds_count{instance="own", model="chain", step="0", step_model="a"}', values: 0+100x30}
      - {series: 'trtserve_requests_total{instance="crashing", model="a", outcome="error"}', values: 0+1x30}
      - {series: 'trtserve_process_restarts_total{instance="crashing", model="a"}', values: 0+1x30}
      - {series: 'trtserve_requests_total{instance="crashing", model="chain", outcome="error"}', values: 0+1x30}
      - {series: 'trtserve_step_duration_seconds_count{instance="crashing", model="chain", step="0", step_model="a"}', values: 0x30}
      - {series: 'trtserve_requests_total{instance="near-share", model="a", outcome="success"}', values: 0+50x30}
      - {series: 'trtserve_requests_total{instance="near-share", model="a", outcome="invalid"}', values: 0+46x30}
      - {series: 'trtserve_requests_total{instance="near-share", model="a", outcome="error"}', values: 0+4x30}
      - {series: 'trtserve_requests_total{instance="near-burst", model="a", outcome="error"}', values: 0x16 500x13}
    promql_expr_test:
      - expr: &firing_for_models group by (alertname, instance, model) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TrtserveModelErrors", instance="step", model="a"}', value: 1}
          - {labels: '{alertname="TrtserveModelErrors", instance="own", model="chain"}', value: 1}
          - {labels: '{alertname="TrtservePythonRestarts", instance="crashing", model="a"}', value: 1}

  - name: restarts of a Python model's processes
    interval: 1m
    input_series:
      - *up
      - {series: 'trtserve_process_restarts_total{instance="three", model="a"}', values: 0x10 1 1 2 2 3x15}
      - {series: 'trtserve_process_restarts_total{instance="near-two", model="a"}', values: 0x10 1 1 2x17}
      - {series: 'trtserve_process_restarts_total{instance="near-past", model="a"}', values: 0 9x29}
      - {series: 'trtserve_process_restarts_total{instance="near-new-core", model="a"}', values: 9x15 0x14}
    promql_expr_test:
      - expr: *firing_for_models
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TrtservePythonRestarts", instance="three", model="a"}', value: 1}

  - name: Python models that use more than they declare
    interval: 1m
    input_series:
      - *up
      - {series: 'trtserve_model_memory_held_bytes{instance="host", device="cpu", model="a", kind="declared"}', values: 1e9x30}
      - {series: 'trtserve_process_memory_private_bytes{instance="host", device="cpu", model="a", process="0"}', values: 0.65e9x30}
      - {series: 'trtserve_process_memory_private_bytes{instance="host", device="cpu", model="a", process="1"}', values: 0.65e9x30}
      - {series: 'trtserve_model_memory_held_bytes{instance="gpu", device="cuda:0", model="a", kind="declared"}', values: 1e9x30}
      - {series: 'trtserve_process_memory_device_bytes{instance="gpu", device="cuda:0", model="a", process="0"}', values: 1.3e9x30}
      - {series: 'trtserve_model_memory_held_bytes{instance="near-share", device="cpu", model="a", kind="declared"}', values: 1e9x30}
      - {series: 'trtserve_process_memory_private_bytes{instance="near-share", device="cpu", model="a", process="0"}', values: 1.2e9x30}
      - {series: 'trtserve_model_memory_held_bytes{instance="near-none", device="cpu", model="a", kind="declared"}', values: 0x30}
      - {series: 'trtserve_process_memory_private_bytes{instance="near-none", device="cpu", model="a", process="0"}', values: 5e9x30}
      # What it declares is the GPU's memory, so its host memory doesn't count.
      - {series: 'trtserve_model_memory_held_bytes{instance="near-gpu", device="cuda:0", model="a", kind="declared"}', values: 1e9x30}
      - {series: 'trtserve_process_memory_private_bytes{instance="near-gpu", device="cuda:0", model="a", process="0"}', values: 5e9x30}
    promql_expr_test:
      - expr: *firing_for_models
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TrtservePythonOverDeclared", instance="host", model="a"}', value: 1}
          - {labels: '{alertname="TrtservePythonOverDeclared", instance="gpu", model="a"}', value: 1}

  - name: sequences that wait for a slot
    interval: 1m
    input_series:
      - *up
      - {series: 'trtserve_sequences_waiting{instance="full", model="a"}', values: 0x13 2x16}
      - {series: 'trtserve_sequences_waiting{instance="near-bursts", model="a"}', values: 0x12 9x3 0 9x12}
    promql_expr_test:
      - expr: *firing_for_models
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TrtserveSequencesWaiting", instance="full", model="a"}', value: 1}

  - name: restarts with workers, each of which raises one alert
    interval: 1m
    input_series:
      - *up
      # One scrape fails while the core is down, and then its counters start again.
      - {series: 'up{job="trtserve", instance="core"}', values: 1x15 0 1x13}
      - {series: 'process_start_time_seconds{job="trtserve", instance="core"}', values: -9000x15 stale 990x13}
      - {series: 'trtserve_server_restarts_total{job="trtserve", instance="core", process="core"}', values: 0x15 stale 1x13}
      - {series: 'trtserve_server_restarts_total{job="trtserve", instance="core", process="worker-0"}', values: 4x15 stale 4x13}
      - {series: 'trtserve_memory_refusals_total{job="trtserve", instance="core", device="cpu"}', values: 7x15 stale 0x13}
      - {series: 'trtserve_model_evictions_total{job="trtserve", instance="core", model="a"}', values: 900x15 stale 0x13}
      - {series: 'trtserve_requests_total{job="trtserve", instance="core", model="a", outcome="success"}', values: 0+900x15 stale 0+900x13}
      - {series: 'trtserve_requests_total{job="trtserve", instance="core", model="a", outcome="rejected"}', values: 5000x15 stale 200x13}
      - {series: 'process_start_time_seconds{job="trtserve", instance="workers"}', values: 0x30}
      - {series: 'trtserve_server_restarts_total{job="trtserve", instance="workers", process="core"}', values: 0x30}
      - {series: 'trtserve_server_restarts_total{job="trtserve", instance="workers", process="worker-0"}', values: 0x15 1x14}
      - {series: 'trtserve_server_restarts_total{job="trtserve", instance="workers", process="worker-1"}', values: 0x17 1x12}
      - {series: 'process_start_time_seconds{job="trtserve", instance="whole"}', values: 0x15 950x14}
      - {series: 'trtserve_server_restarts_total{job="trtserve", instance="whole", process="core"}', values: 2x15 0x14}
      - {series: 'trtserve_server_restarts_total{job="trtserve", instance="whole", process="worker-0"}', values: 2x15 0x14}
      # Two things happened here: the core restarted, and later the whole server.
      - {series: 'process_start_time_seconds{job="trtserve", instance="both"}', values: 0x10 650x4 950x14}
      - {series: 'trtserve_server_restarts_total{job="trtserve", instance="both", process="core"}', values: 0x10 1x4 0x14}
      - {series: 'process_start_time_seconds{job="trtserve", instance="near-past"}', values: 0x2 170x27}
      - {series: 'trtserve_server_restarts_total{job="trtserve", instance="near-past", process="core"}', values: 0x2 1x27}
      - {series: 'trtserve_server_restarts_total{job="trtserve", instance="near-past", process="worker-0"}', values: 0x2 1x27}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TrtserveCoreRestarted", instance="core"}', value: 1}
          - {labels: '{alertname="TrtserveWorkerRestarted", instance="workers"}', value: 1}
          - {labels: '{alertname="TrtserveRestarted", instance="whole"}', value: 1}
          - {labels: '{alertname="TrtserveCoreRestarted", instance="both"}', value: 1}
          - {labels: '{alertname="TrtserveRestarted", instance="both"}', value: 1}
      - {expr: 'count_over_time(ALERTS{alertstate="firing", instance="core", alertname!="TrtserveCoreRestarted"}[30m])', eval_time: 30m, exp_samples: []}

  - name: a lost device, after which the server stays down or is started again
    interval: 1m
    input_series:
      - {series: 'up{job="trtserve", instance="gone"}', values: 1x18 0x11}
      - {series: 'up{job="trtserve", instance="near-one-scrape"}', values: 1x19 0 1x9}
      - {series: 'up{job="other", instance="near-other-job"}', values: 0x30}
      - {series: 'process_start_time_seconds{job="other", instance="near-other-job"}', values: 0+60x30}
      # Between two scrapes, so `up` never falls.
      - {series: 'up{job="trtserve", instance="quick"}', values: 1x30}
      - {series: 'process_start_time_seconds{job="trtserve", instance="quick"}', values: 0x18 1100x11}
      - {series: 'process_start_time_seconds{job="trtserve", instance="near-past"}', values: 0x3 200x26}
      # A rollout: a new pod takes an old one's place.
      - {series: 'process_start_time_seconds{job="trtserve", instance="near-old-pod"}', values: 0x18 stale}
      - {series: 'process_start_time_seconds{job="trtserve", instance="near-new-pod"}', values: _x18 1050x12}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TrtserveDown", instance="gone"}', value: 1}
          - {labels: '{alertname="TrtserveRestarted", instance="quick"}', value: 1}

  - name: no target is left, as when no pod can get a GPU
    interval: 1m
    input_series:
      - {series: 'up{job="trtserve", instance="last"}', values: 1x10 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 11m, exp_samples: []}
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="TrtserveDown"}', value: 1}
