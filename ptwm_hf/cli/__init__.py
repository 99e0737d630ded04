"""The `ptwm-hf` command."""

from ptwm_hf.cli.app import main

__all__ = ["main"]
