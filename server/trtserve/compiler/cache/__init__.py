"""The build cache: compiled models, kept on disk by the content of their source."""
