"""Statistics of a model's tensors, the ranges that follow from them, and calibration caches."""
