# yaml-language-server: $schema=server.schema.json
# trtserve serve --config configs/high_performance.yaml
# Spends memory on speed: batches of up to 64 on 8 streams, and contexts that keep their activation
# memory. On a GPU it also builds harder and replays CUDA graphs.
preset: high_performance
sources: [../engines]

device:
  # stream_count: 4 # each stream has its own contexts, so fewer streams take less memory
