"""Under torchrun: a run that resumes from compressed checkpoints ends with the bits of one without the callback."""

import sys
from pathlib import Path

import torch.distributed

from ptwm_hf import PtwmCallback
from tests.support.models import build, same_weights
from tests.support.training import train

root, options = Path(sys.argv[1]), {"ddp_backend": "gloo", "save_total_limit": 3}
plain = train(build(), root / "plain", **options)
train(build(), root / "run", PtwmCallback(differences=True), **options)
torch.distributed.barrier()
resumed = train(build(seed=1), root / "run", PtwmCallback(differences=True), resume=2, **options)
assert torch.distributed.get_world_size() == 2 and same_weights(resumed.model, plain.model)
torch.distributed.barrier()
