"""`doctor --test`: small models of each kind, built and run on the user's own TensorRT."""
