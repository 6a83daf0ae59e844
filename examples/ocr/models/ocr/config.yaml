# What clients call: a picture's file in, and its lines of text out.
inputs:
  picture: {datatype: BYTES, dims: [1]}
outputs:
  texts: {datatype: BYTES, dims: [-1]}
  boxes: {datatype: FP32, dims: [-1, 4, 2]} # each line's corners, as x and y in the picture
  scores: {datatype: FP32, dims: [-1]}

# On the left of each colon is the step's name for a tensor, and on the right the pipeline's.
ensemble:
  steps:
    - model: prepare
      inputs: {picture: picture}
      outputs: {page: page, layout: layout, pixels: pixels}
    - model: detector
      inputs: {x: pixels}
      outputs: {fetch_name_0: text_map}
    - model: read
      inputs: {page: page, layout: layout, text_map: text_map}
      outputs: {texts: texts, boxes: boxes, scores: scores}
