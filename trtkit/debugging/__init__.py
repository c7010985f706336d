"""What lies behind dump-tensors, compare, inspect and doctor."""
