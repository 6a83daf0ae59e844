# A server config in the loosest spellings that the reader and the schema must both take.
x-range: &range [1, "8", 32]
.queue: &queue {max_size: "16", timeout: 1.5 s}

sources: engines
preset: Memory-Optimized
port: "8001"
backend: TensorRT_RTX
strategy: kON_PROFILE_CHANGE
memory_budget: 2 GB
load: ON_DEMAND
idle_timeout: 10min
max_request_size: 2g
cache_dir: cache
log_level: WARNING
header_forward_pattern: (?-i)^X-
device:
  kind: CUDA
  enable_multi_gpu: 1
  preferred_gpu_ids: 0, 1
  stream_count: Auto
  memory_pool_size: 50%
  precision_mode: FP32
  enable_tensor_cores: "off"
options:
  cuda_graphs: true
  graph_opt_level: "-2"
  fuse_preprocess: no
models:
  empty:
  a:
    versions: [2, "1"]
    device: cuda:1
    pinned: 0
    tolerance: 2%
    samples: inputs.jsonl
    plugins: lib.so
    weight_streaming: true
    axes: {x: [N, null]}
    profiles:
      - {name: 128, strategy: STATIC, dims: {N: *range, M: 4}}
      - shapes: {x: {min: [1, 1], opt: [2, 2], max: [4, 4]}}
        values: {s: {min: [-1], opt: [0], max: [1]}}
        dims:
    batching: {enabled: Yes, max_delay: 500us, pad: {axis: M, values: {x: "1", y: -0.5, z: true}}}
    queue: {<<: *queue}
    images:
      x: {size: "224", resize: Centre-Crop, crop_share: 7/8, channels: Gray, mean: 0.5, fill: [1, "2", 3]}
      y:
    options:
      comp_node_seq_record_level: 1
      fuse_preprocess:
        x: {from: Float16, layout: NCHW, scale: 1/255, mean: 0.5, std: [0.2, "0.3", 1e-2]}
        y:
  code: {backend: Python, instances: "2", memory: 1 GB, decoupled: yes, calls: a, python: .venv}
  steps: {ensemble: {steps: [{model: a, version: "1", inputs: {x: x}, outputs: {y: y}}]}}
  b: {versions: ALL, weight_streaming: 1GiB, queue: {timeout: 0}, batching: null}
