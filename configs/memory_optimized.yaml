# yaml-language-server: $schema=server.schema.json
# trtserve serve --config configs/memory_optimized.yaml
# Spends speed on memory: batches of up to 16 on one stream, and a pool that is given back when idle.
preset: memory_optimized
sources: [../engines]

# memory_budget: 1GiB
# load: on-demand # load a model at its first request, and evict others to make room
# idle_timeout: 10min # with on-demand

device:
  # pool_idle_timeout: 30s # the preset's is 1s
