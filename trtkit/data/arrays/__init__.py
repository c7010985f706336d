"""Arrays as samples, from files, scripts and iterables."""
