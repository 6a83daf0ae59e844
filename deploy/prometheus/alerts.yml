# docs/operations/monitoring.md explains each rule. None looks at how full the budget is:
# a healthy on-demand server keeps it nearly full.
# Sums use `without`, so that an alert keeps its target's labels.
groups:
  - name: trtserve
    rules:
      - alert: TrtserveMemoryWaits
        expr: |
          increase(trtserve_memory_waits_total[5m]) > 10
          and
          increase(trtserve_memory_waits_total[5m])
            > 0.1 * sum without (model, version, profile, strategy) (increase(trtserve_runs_total[5m]))
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Over a tenth of the runs of {{ $labels.instance }} on {{ $labels.device }} wait for memory"
          description: >-
            The budget or the pool's limit doesn't hold a run for each stream, so streams stand idle.
            `trtserve plan SOURCE --json` gives the budget at which nothing waits, as
            unconstrained_bytes. Raise `--memory-budget` towards it, and `device.memory_pool_size`
            if that is set. Or make room: `--strategy user_managed`, smaller profiles, fewer models.

      # A refusal at start-up can come before the first scrape, and then shows as no increase.
      - alert: TrtserveMemoryRefusals
        expr: |
          increase(trtserve_memory_refusals_total[10m]) > 0
          or
          (
            trtserve_memory_refusals_total > 0
            and ignoring (device) time() - process_start_time_seconds < 600
          )
        labels:
          severity: warning
        annotations:
          summary: "A request or a load could never fit the budget of {{ $labels.instance }} on {{ $labels.device }}"
          description: >-
            Trying again won't help. The caller's 503, or the log for a load, has the bytes that
            were needed, and `trtserve status` shows who holds the rest. Raise `--memory-budget`,
            evict with `--load on-demand`, or have the caller send smaller shapes. If a build
            didn't fit, run `trtserve build SOURCE` before serving.

      # A GPU's allowance is for its CUDA context and kernels. The CPU's figure is the whole
      # process's, so beside a GPU it counts NVIDIA's libraries and is left out.
      - alert: TrtserveMemoryOutsideLedger
        expr: |
          (
            trtserve_device_memory_observed_bytes{device!="cpu"} - trtserve_device_memory_committed_bytes
              > 2^30 + 0.05 * trtserve_device_memory_committed_bytes
          )
          or
          (
            trtserve_device_memory_observed_bytes{device="cpu"} - trtserve_device_memory_committed_bytes
              > 2^28 + 0.1 * trtserve_device_memory_committed_bytes
            unless ignoring (device) trtserve_device_memory_committed_bytes{device!="cpu"}
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanize1024 }}B more of {{ $labels.device }} than its ledger shows"
          description: >-
            The budget doesn't bound this memory, so the device can run out. Look at the panel
            "Outside the ledger". If it is level, lower `--memory-budget` to leave it room. If it
            stepped up at a load, suspect that model's plugins, CUDA graphs or operators. On the CPU
            it includes waiting requests, which `max_pending_size` bounds. If it keeps growing, it
            is a leak, and only a restart gives it back.

      # The last clause finds a few models that evict each other beside a busy one.
      - alert: TrtserveEvictionThrash
        expr: |
          sum without (model, version) (increase(trtserve_model_evictions_total[5m])) > 30
          and
          (
            sum without (model, version) (increase(trtserve_model_evictions_total[5m]))
              > 0.1 * sum without (model, version, outcome) (increase(trtserve_requests_total[5m]))
            or
            max without (model, version) (increase(trtserve_model_evictions_total[5m])) > 10
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has evicted models {{ $value | printf \"%.0f\" }} times in 5 minutes"
          description: >-
            The models in use don't fit together, so requests keep waiting for loads. The panel
            "Evictions by model" names them, and `trtserve plan SOURCE` gives their sizes. Raise
            `--memory-budget`, shrink them with `--strategy user_managed` or a lower `precision`,
            or divide them between servers. `pinned: true` protects one at the others' cost.

      - alert: TrtserveShedding
        expr: |
          sum without (model, version, outcome) (increase(trtserve_requests_total{outcome=~"rejected|timeout"}[2m]))
            / sum without (model, version, outcome) (increase(trtserve_requests_total[2m]))
            > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} turns away {{ $value | humanizePercentage }} of its requests"
          description: >-
            They get a 503 or time out. The panel "Failures by model" says whose. If queues are
            deep, add servers, or streams with `--streams`; a larger `queue.max_size` or
            `queue.timeout` helps only with bursts. If they aren't, read the 503: the model may be
            unloaded or have failed to load, or memory may have run out.

      # A server exits about a second after it loses a device, so no series reports the loss.
      # These two see what follows: it stays down, or something starts it again.
      - alert: TrtserveDown
        expr: up{job="trtserve"} == 0 or absent(up{job="trtserve"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ or $labels.instance \"trtserve\" }} can't be scraped, and may have lost its device"
          description: >-
            It has exited, hangs or is out of reach. Read the end of its log, with
            `docker compose logs trtserve` or `kubectl logs POD`. A lost device leaves a CUDA error
            or the watchdog's limit there. Check the GPU with `nvidia-smi` and
            `trtserve doctor --device cuda:0` before you start it again.

      - alert: TrtserveRestarted
        expr: changes(process_start_time_seconds{job="trtserve"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has restarted, and may have lost its device"
          description: >-
            If no one restarted it, it lost a device, crashed or was killed for host memory. Read the
            old process's last lines, with `docker compose logs trtserve` or
            `kubectl logs --previous POD`. After a CUDA error, check the GPU with `nvidia-smi` and
            `trtserve doctor --device cuda:0`. If a run passed the watchdog's limit, the log names
            its model; raise `--watchdog` only if such runs are sound.
