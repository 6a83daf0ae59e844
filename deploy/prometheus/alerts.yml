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
            `trtserve status` shows who holds the rest.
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
            Trying again won't help. `trtserve status` lists the refusal among its events, and shows
            who holds the memory. The caller's 503 has the bytes that were needed. Raise `--memory-budget`,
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
            The budget doesn't bound this memory, so the device can run out. `trtserve status` lists
            the recent loads. Set them beside the panel "Outside the ledger".
            If it is level, lower `--memory-budget` to leave it room. If it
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
            The models in use don't fit together, so requests keep waiting for loads.
            `trtserve status` lists the loads and evictions. The panel
            "Evictions by model" ranks them, and `trtserve plan SOURCE` gives their sizes. Raise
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
            They get a 503 or time out. `trtserve status` lists the recent shedding among its
            events, and the panel "Turned away, by model" says whose it is. If queues are
            deep, add servers, or streams with `--streams`; a larger `queue.max_size` or
            `queue.timeout` helps only with bursts. If they aren't, read the 503: the model may be
            unloaded or have failed to load, or memory may have run out.

      # A step's error fails its ensemble too, and a crash fails the requests in hand. Only the cause
      # is named: an ensemble is left out while one of its steps is failing, and so is a model for
      # which TrtservePythonRestarts holds.
      - alert: TrtserveModelErrors
        expr: |
          sum without (outcome) (increase(trtserve_requests_total{outcome="error"}[5m]))
            / sum without (outcome) (increase(trtserve_requests_total[5m]))
            > 0.05
          unless ignoring (step, step_model)
          (
            trtserve_step_duration_seconds_count
            and ignoring (model, version, step)
            label_replace(
              sum without (outcome) (increase(trtserve_requests_total{outcome="error"}[5m]))
                / sum without (outcome) (increase(trtserve_requests_total[5m]))
                > 0.05,
              "step_model", "$1", "model", "(.*)"
            )
          )
          unless
          round(increase(trtserve_process_restarts_total[15m])) >= 3
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.model }} fails {{ $value | humanizePercentage }} of its requests on {{ $labels.instance }}"
          description: >-
            They get a 500, and so does any ensemble that has this model as a step. `trtserve status`
            shows whether it was loaded or rebuilt when that began. If so, put its old files back.
            The callers' errors and the log have the cause.

      - alert: TrtservePythonRestarts
        expr: round(increase(trtserve_process_restarts_total[15m])) >= 3
        labels:
          severity: critical
        annotations:
          summary: "The processes of {{ $labels.model }} on {{ $labels.instance }} have restarted {{ $value }} times in 15 minutes"
          description: >-
            Its code crashes, exits or hangs, and each time its requests in hand get a 500.
            `trtserve status` lists the restarts, and the log has each traceback. If there is none,
            the kernel may have killed it for memory: see the panel "Python host memory". If
            `execute` is only slow, raise the model's `run_timeout`.

      # A model that declares nothing has made no promise, and is left out.
      - alert: TrtservePythonOverDeclared
        expr: |
          sum without (process) (
            trtserve_process_memory_device_bytes or trtserve_process_memory_private_bytes{device="cpu"}
          )
            > ignoring (kind) 1.25 * (trtserve_model_memory_held_bytes{kind="declared"} > 0)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }} uses {{ $value | humanize1024 }}B of {{ $labels.device }} on {{ $labels.instance }}, far more than it declares"
          description: >-
            The budget counts only the model's `memory`, so the device can run out. `trtserve status`
            shows who else holds it, and the panel "Python instances" has both figures. Raise `memory`
            to what its processes use. If that keeps growing, its code has a leak.

      - alert: TrtserveSequencesWaiting
        expr: trtserve_sequences_waiting > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} sequences wait for a slot of {{ $labels.model }} on {{ $labels.instance }}"
          description: >-
            Every slot is taken, so a new sequence gets no answer until another ends. `trtserve status`
            shows the model's memory and recent events. If the panel "Open sequences" stays level
            while traffic falls, callers leave without ending theirs: lower `sequences.idle_timeout`.
            Otherwise raise `sequences.slots`.

      # A server exits about a second after it loses a device, so no series reports the loss.
      # These three see what follows: it stays down, it is started again, or with workers its core is.
      - alert: TrtserveDown
        expr: up{job="trtserve"} == 0 or absent(up{job="trtserve"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ or $labels.instance \"trtserve\" }} can't be scraped, and may have lost its device"
          description: >-
            It has exited, hangs or is out of reach. If `trtserve status` says that the core is being
            restarted, the workers are up. Read the end of its log, with
            `docker compose logs trtserve` or `kubectl logs POD`. A lost device leaves a CUDA error
            or the watchdog's limit there. Check the GPU with `nvidia-smi` and
            `trtserve doctor --device cuda:0` before you start it again.

      # With workers, the start time is the core's. Each rise in the count of the core's restarts
      # explains one change of it. A new server leaves that count at 0, or makes it fall.
      - alert: TrtserveRestarted
        expr: |
          changes(process_start_time_seconds{job="trtserve"}[15m]) > 0
          unless
          changes(process_start_time_seconds{job="trtserve"}[15m])
            <= ignoring (process)
          changes(trtserve_server_restarts_total{process="core"}[15m])
            - resets(trtserve_server_restarts_total{process="core"}[15m])
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has restarted, and may have lost its device"
          description: >-
            If no one restarted it, it lost a device, crashed or was killed for host memory.
            `trtserve status` shows whether its models are back, but its events begin with the new
            process. Read the old one's last lines, with `docker compose logs trtserve` or
            `kubectl logs --previous POD`. After a CUDA error, check the GPU with `nvidia-smi` and
            `trtserve doctor --device cuda:0`. If a run passed the watchdog's limit, the log names
            its model; raise `--watchdog` only if such runs are sound.

      - alert: TrtserveCoreRestarted
        expr: increase(trtserve_server_restarts_total{process="core"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The core of {{ $labels.instance }} has restarted, and may have lost its device"
          description: >-
            A library crashed, CUDA failed, a run passed the watchdog's limit, or it was killed. Its
            sequences have ended, and requests got a 503 until their models were back.
            `trtserve status` lists the restart, and the log names the models that were at work. One
            that is at work in three crashes is set aside. After a CUDA error, check the GPU with
            `nvidia-smi` and `trtserve doctor --device cuda:0`.

      - alert: TrtserveWorkerRestarted
        expr: sum without (process) (increase(trtserve_server_restarts_total{process!="core"}[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "A worker of {{ $labels.instance }} has restarted"
          description: >-
            Its connections were closed, and the models were untouched. `trtserve status` lists the
            restart, and the log says how it ended. If it was killed for host memory, see the panel
            "Host memory of cores and workers", and give the server more, or fewer `--workers`.
