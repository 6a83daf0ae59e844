"""Rules that hold for any input or order of steps, tried on drawn ones."""
