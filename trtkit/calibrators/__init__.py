"""Sources of `{name: array}` samples, and calibration caches."""
