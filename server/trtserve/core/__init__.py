"""The core: models and devices behind a boundary that only plain data crosses."""
