"""Loading an engine and running it."""
