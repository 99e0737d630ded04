"""Named by pickles of release 0.1.0."""

from ptwm_hf.api.files import safe_open

__all__ = ["safe_open"]
