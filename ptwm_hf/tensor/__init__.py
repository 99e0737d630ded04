"""The tensor that stays compressed. Importing any part of it registers all its operators, and its pickling."""

from ptwm_hf.tensor import compiling, composites, conversions, joins, linear, lookups, pickling, products

__all__ = ["compiling", "composites", "conversions", "joins", "linear", "lookups", "pickling", "products"]
