# It runs in rapidocr's environment, so the server's needs neither that nor OpenCV.
python: ../../.venv

inputs:
  picture: {datatype: BYTES, dims: [1]}
outputs:
  page: {datatype: UINT8, dims: [-1, -1, 3]} # the picture, scaled and padded
  layout: {datatype: BYTES, dims: [1]} # JSON that says how, to map boxes back to the picture
  pixels: {datatype: FP32, dims: [1, 3, -1, -1]} # the page, as the detector takes it
