"""Sets of weight files: their names and index, the guard, staging and conversion."""
