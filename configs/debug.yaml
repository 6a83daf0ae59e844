# yaml-language-server: $schema=server.schema.json
# trtserve serve --config configs/debug.yaml
# For finding a fault: one stream, batches of one, the least optimisation and verbose logs. On a GPU
# each step is waited for, so that an error points at its cause.
preset: debug
sources: [../engines]

# log_format: json
