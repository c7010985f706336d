"""Labels, in the forms that people keep them in."""
