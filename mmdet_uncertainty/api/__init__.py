"""What the commands do, as functions. This file imports nothing, so that `evaluate` starts fast."""
