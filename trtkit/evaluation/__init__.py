"""What a model's outputs mean, and how far another model's are from them."""
