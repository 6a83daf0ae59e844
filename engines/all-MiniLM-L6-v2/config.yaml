# Sentence embeddings, from sentence-transformers/all-MiniLM-L6-v2 (Apache-2.0) in Xenova's export.
source: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx

# It takes text at /v1/embeddings, with the repository's own tokenizer. This export lacks the files
# that say the rest: like sentence-transformers, it cuts a text at the 256 tokens it was tuned for.
text: {task: embed, max_length: 256, truncate: true, pooling: mean, normalize: true}

# What a request with tensors gets. List `embedding` too, for the pooled vector.
outputs: {last_hidden_state: {}}

# Real requests, for the warm-up, the batching check and any lower precision: try `precision: fp16`.
samples: samples.jsonl

# Ranges are [min, opt, max].
profiles:
  - name: query
    strategy: static
    dims: {batch_size: [1, 1, 32], sequence_length: [1, 8, 16]}
  - name: sentence
    strategy: on_profile_change
    dims: {batch_size: [1, 4, 8], sequence_length: [17, 32, 64]}
  - name: paragraph
    strategy: on_profile_change
    dims: {batch_size: [1, 4, 8], sequence_length: [65, 128, 128]}
  - name: document
    strategy: user_managed
    dims: {batch_size: [1, 1, 4], sequence_length: [129, 256, 512]}
