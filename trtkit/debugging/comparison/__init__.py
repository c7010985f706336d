"""Comparing two runs tensor by tensor, and tracing their difference to its source."""
