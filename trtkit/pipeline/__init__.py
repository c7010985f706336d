"""The steps from a BuildSpec to an engine, as functions from frozen values to frozen values."""
