"""One thin module per command: options in, a public function called, its result shown."""
