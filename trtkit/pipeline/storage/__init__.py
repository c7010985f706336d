"""Where a recipe is kept between builds: the calibration cache and the tuned plan, in one kind of archive."""
