"""Pictures as samples: decoding, preprocessing, and pairing those of several inputs."""
