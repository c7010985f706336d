"""What lies behind `tune`."""
