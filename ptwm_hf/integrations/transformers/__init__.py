"""The hooks into transformers. Each module is imported with the part of transformers that it patches."""

from ptwm_hf.integrations.mechanism import Feature, when_imported
from ptwm_hf.integrations.state import READING, WRITING

LOADING = Feature("loading compressed checkpoints with transformers", READING)
PTWM_FILES = Feature("loading .ptwm files with transformers", LOADING)
KEEPING = Feature("keep_compressed", LOADING)
SAVING = Feature("saving compressed checkpoints with transformers", WRITING)
PUSHING = Feature("pushing compressed checkpoints with transformers", SAVING)
# Nobody asks for these, so nothing is refused without them.
FAST_LOADING = Feature("loading at full speed")
WATCHING = Feature("telling that a save came between reading a config and its weights")
FOOTPRINT = Feature("counting compressed bytes in get_memory_footprint")
GUARDING = Feature("keeping the guard in a config that is saved alone")
RESUMING = Feature("finishing an interrupted conversion before Trainer reads a checkpoint")
ROTATING = Feature("keeping the order of Trainer's checkpoints, and those that are base models")
TRAINER_PUSHES = Feature("holding Trainer's pushes to the rules of compressed pushes")

CONFIGURATION = "transformers.configuration_utils"
MODELING, LOADER = "transformers.modeling_utils", "transformers.core_model_loading"
TRAINER = "transformers.trainer"
AUTO_CONFIG = "transformers.models.auto.configuration_auto"

when_imported(CONFIGURATION, f"{__name__}.configs", GUARDING)
when_imported(AUTO_CONFIG, f"{__name__}.auto", WATCHING)
when_imported("transformers.quantizers.auto", f"{__name__}.quantizer", KEEPING)
when_imported(MODELING, f"{__name__}.loading", LOADING)
when_imported(MODELING, f"{__name__}.speed_and_size", FAST_LOADING, FOOTPRINT)
when_imported(MODELING, f"{__name__}.saving", SAVING)
when_imported(TRAINER, f"{__name__}.checkpoints", RESUMING, ROTATING)
when_imported(TRAINER, f"{__name__}.pushes", TRAINER_PUSHES)
