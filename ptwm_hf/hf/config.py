"""Named by pickles of release 0.1.0."""

from ptwm_hf.config import PtwmConfig

__all__ = ["PtwmConfig"]
