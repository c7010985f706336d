"""What every other package needs: errors, options, results, shapes, files and progress."""
