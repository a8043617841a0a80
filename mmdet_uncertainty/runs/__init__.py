"""A run: its folder, its config, its checkpoint, its splits, and the detector that they give."""
