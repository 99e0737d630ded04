"""The handlers for diffusers. `integrations.patches` says which function each one serves.

loading        a model's `from_pretrained` and `from_single_file`
kept_weights   the work of a `keep_compressed` load
saving         a model's `save_pretrained` and `push_to_hub`
pipelines      passes `PtwmConfig` and `compress=` from a pipeline to its models
offloading     `device_map`, and groups of weights that are offloaded to disk

We use none of diffusers' quantizer hooks. They see a shard only once all of it is decoded, and a model that has a
quantizer gets other dtypes than the plain one, and refuses casts.
"""
