"""Where samples come from: pictures, texts, arrays, noise and tensor files."""
