"""Text and images to tensors, and answers back."""
