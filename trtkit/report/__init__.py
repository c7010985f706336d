"""Tables, JSON and HTML from plain result objects."""
