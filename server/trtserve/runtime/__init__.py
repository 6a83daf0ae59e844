"""From a model file to an engine that has been measured and checked."""
