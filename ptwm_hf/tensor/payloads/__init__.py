"""The forms in which one tensor's values are held. `base` has their protocol, and `forms` chooses among them."""
