"""The hooks into diffusers. Each module is imported with the part of diffusers that it patches."""

from ptwm_hf.integrations.mechanism import Feature, when_imported
from ptwm_hf.integrations.state import READING, WRITING

LOADING = Feature("loading compressed checkpoints with diffusers", READING)
REGISTRY = Feature("PtwmConfig for a pipeline", LOADING)
SINGLE_FILES = Feature("PtwmConfig in from_single_file", LOADING)
SAVING = Feature("saving compressed checkpoints with diffusers", WRITING)
PUSHING = Feature("pushing compressed checkpoints with diffusers", SAVING)
PIPELINES = Feature("loading and saving compressed pipelines", SAVING)
MODULAR_PIPELINES = Feature("loading and saving compressed modular pipelines", SAVING)
# Nobody asks for these, so nothing is refused without them.
GUARDING = Feature("keeping the guard in a config that is saved alone")
SIZES = Feature("counting compressed bytes in get_memory_footprint and device_map")
DISK_GROUPS = Feature("offloading groups to disk compressed")

CONFIGURATION, MODELING = "diffusers.configuration_utils", "diffusers.models.modeling_utils"
PIPELINE, GROUPS = "diffusers.pipelines.pipeline_utils", "diffusers.hooks.group_offloading"
MODULAR = "diffusers.modular_pipelines.modular_pipeline"
SINGLE_MODEL, SINGLE_PIPELINE = "diffusers.loaders.single_file_model", "diffusers.loaders.single_file"

when_imported(CONFIGURATION, f"{__name__}.configs", LOADING, GUARDING)
when_imported("diffusers.quantizers.auto", f"{__name__}.registry", REGISTRY)
when_imported(MODELING, f"{__name__}.loading", LOADING)
when_imported(MODELING, f"{__name__}.saving", SAVING)
when_imported(MODELING, f"{__name__}.sizes", SIZES)
when_imported(SINGLE_MODEL, f"{__name__}.single_file", SINGLE_FILES)
when_imported(SINGLE_PIPELINE, f"{__name__}.single_file")
when_imported(PIPELINE, f"{__name__}.pipelines", PIPELINES)
when_imported(MODULAR, f"{__name__}.modular", MODULAR_PIPELINES)
when_imported(GROUPS, f"{__name__}.groups", DISK_GROUPS)
