# For each pixel, how likely it is to be text.
axes: {x: [batch, null, height, width]}

# Ranges are [min, opt, max]. rapidocr scales a picture down to 2000 pixels on its longer side, then
# up to 736 on its shorter, and `prepare` lets none through that is over 8 times as long as that.
profiles:
  - name: page
    dims: {batch: 1, height: [736, 1024, 2016], width: [736, 1024, 2016]}
  - name: wide
    dims: {batch: 1, height: 736, width: [2016, 2944, 5888]}
  - name: tall
    dims: {batch: 1, height: [2016, 2944, 5888], width: 736}
