# For every 8 pixels along each line, how likely each of 18,710 characters is.
axes: {x: [batch, null, null, width]}
profiles:
  - dims: {batch: 1, width: [320, 960, 9600]}
