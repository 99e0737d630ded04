"""A seeded part of torch's own operator samples. `make sweep` runs all of them."""

import pytest

from tests.support.files import ROOT, run_python

# Each of these takes a path of its own through the kept tensor.
DELICATE = """native_batch_norm nn.functional.batch_norm nn.functional.instance_norm nn.functional.embedding_bag kron
matmul addmm __getitem__ index_select cat stack chunk as_strided_copy to linalg.cond prod fft.hfft2 sparse.mm.reduce"""


def test_operator_samples():
    pytest.importorskip("expecttest")
    done = run_python(ROOT / "tests/scripts/operators.py", "--samples", 6, "--share", 0.1, *DELICATE.split())
    assert int(done.stdout.split()[2]) > 2000 and done.stdout.endswith(" 0 operators failed\n")
