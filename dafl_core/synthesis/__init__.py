"""Sources of training images. None has access to evaluation data."""
