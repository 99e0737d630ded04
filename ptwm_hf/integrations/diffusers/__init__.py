"""The hooks into diffusers. Each module is imported with the part of diffusers that it patches."""

from ptwm_hf.integrations.mechanism import Feature, when_imported
from ptwm_hf.integrations.state import READING

LOADING = Feature("loading compressed checkpoints with diffusers", READING)
GUARDING = Feature("keeping the guard in a config that is saved alone")

CONFIGURATION = "diffusers.configuration_utils"

when_imported(CONFIGURATION, f"{__name__}.configs", LOADING, GUARDING)
