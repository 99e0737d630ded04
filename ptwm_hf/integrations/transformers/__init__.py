"""The handlers for transformers. `integrations.patches` says which function each one serves.

loading        `from_pretrained`
quantizer      the quantizer that is attached during a `keep_compressed` load
kept_weights   its work: which weights are kept, and what `device_map` planning is told of their sizes
saving         `save_pretrained` and `push_to_hub`
trainer        how every Trainer resumes, rotates and pushes its checkpoints
callback       `PtwmCallback`
"""
