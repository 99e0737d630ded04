"""The forms that compressed values take in memory. `base` says what a layout is, and `choice` lists them."""
