python: ../../.venv

# What its code calls, so that `trtserve check` and `trtserve plan` see the whole pipeline.
calls: [classifier, recognizer]

inputs:
  page: {datatype: UINT8, dims: [-1, -1, 3]}
  layout: {datatype: BYTES, dims: [1]}
  text_map: {datatype: FP32, dims: [1, 1, -1, -1]}
outputs:
  texts: {datatype: BYTES, dims: [-1]}
  boxes: {datatype: FP32, dims: [-1, 4, 2]}
  scores: {datatype: FP32, dims: [-1]}
