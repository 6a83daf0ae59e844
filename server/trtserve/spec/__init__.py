"""What a model takes and gives: tensors, profiles, views and padding."""
