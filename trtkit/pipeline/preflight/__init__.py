"""Refusing, before the work, what could only fail or mislead: options, nodes, shapes and data."""
