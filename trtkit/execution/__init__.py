"""Running a model or an engine: named inputs to named tensors."""
