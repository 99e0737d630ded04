"""Calibrated rounding: which weights matter, the steps that follow, and the search for a size. Start at `model`."""
