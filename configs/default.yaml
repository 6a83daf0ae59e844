# yaml-language-server: $schema=server.schema.json
# trtserve serve --config configs/default.yaml
# Batches of up to 32 on 4 streams, with activation memory from a shared pool.
# Paths are relative to this file. docs/reference/config.md lists every key.
preset: default
sources: [../engines]

host: 127.0.0.1
port: 8000
load: all # or on-demand, explicit
# memory_budget: 2GiB # by default, 90% of what is free

device:
  kind: auto # a GPU if one is usable, and otherwise the CPU
  # batch_size: 32 # a key that is given beats the preset
