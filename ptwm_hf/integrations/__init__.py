"""The patch mechanism, and the hooks into each other library."""
