"""Dumping the tensors inside a model or an engine."""
