# trtserve serve --config configs/default.yaml
# The keys are the flags' names. Paths are relative to this file.
sources: [../engines]

host: 127.0.0.1
port: 8000
strategy: user_managed # for profiles and models that name none
load: all # or on-demand, explicit
max_request_size: 64MiB
log_format: plain
# memory_budget: 2GiB  # default: 90% of what is free

device:
  kind: auto
  batch_size: 32 # the most rows merged, where no profile bounds them
  # stream_count: 4
