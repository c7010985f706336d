"""From a float model to a reduced-precision one: where, what range, how, and how good."""
