"""One weight file."""
