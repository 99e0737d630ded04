"""The tensor that stays compressed."""
