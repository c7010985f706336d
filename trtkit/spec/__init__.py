"""What the user asks for, as frozen values. Nothing here is slow to import."""
