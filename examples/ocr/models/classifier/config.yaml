# Whether each line is upside down.
axes: {x: [batch, null, height, width]}
profiles:
  - dims: {batch: 1, height: 48, width: 192}
