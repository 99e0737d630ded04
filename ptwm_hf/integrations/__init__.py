"""Everything that ptwm_hf changes in other libraries. Start at `patches`, which lists it all.

patches       the table of patches, `install` and `uninstall`
mechanism     how one patch is applied, checked and undone
state         the load or save that is running, through which the handlers talk to each other

The handlers of one library: `safetensors`, `torch`, `children` (for multiprocessing), `transformers`, `diffusers` and
`vllm`. None imports another library's. What transformers and diffusers have in common lies beside them:

loading       opens and checks a checkpoint's files, and notes on the model how it saves
saving        stages a save, compresses its shards, and starts its push
configs       takes the guard out of config.json as it is read, and keeps it there as it is written
offload       weights that Accelerate reads from the checkpoint long after the load

A load: the library's `from_pretrained` handler sets `state.LOAD`, and opens the files into it. The library then reads
them through the patched safetensors, which finds them there.

A save: the library's `save_pretrained` handler sets `state.SHARD_WRITER`, and lets the library save into a staging
folder. The patched `safetensors.torch.save_file` hands each shard to that writer.
"""
