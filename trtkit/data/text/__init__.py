"""Texts as samples: reading and tokenizing them."""
