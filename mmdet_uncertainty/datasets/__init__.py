"""Label files, result files, images and transforms."""
