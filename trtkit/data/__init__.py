"""Where samples come from: pictures, arrays, noise and tensor files."""
