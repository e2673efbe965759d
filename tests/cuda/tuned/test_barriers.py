"""Mutation: with any one barrier of our kernels deleted from the source, the sanitizer objects."""

import shutil

import pytest

from tests.helpers import ROOT, python

BARRIERS = [
    (path.relative_to(ROOT), number)
    for path in sorted((ROOT / "refnet" / "cuda").rglob("*.py"))
    for number, line in enumerate(path.read_text("utf-8").splitlines())
    if line.strip().startswith("cuda.sync")
]

WORK = """
import numpy as np, refnet
from refnet.testing import check_parity
layer = refnet.{}
x = np.random.default_rng(0).normal(size=(2, 2048)).astype(layer.dtype or "f4")
check_parity(layer, x).assert_ok()
"""
ATTENTION = """
import numpy as np, refnet
from refnet.emulator import sanitize
with sanitize():
    refnet.Attention().on("cuda")(*[np.ones((64, 64), "f2")] * 3)
"""
CONVOLUTION = """
import numpy as np, refnet
from refnet.emulator import sanitize
with sanitize():
    refnet.Conv2d(2, 2, 3).on("cuda")(np.ones((2, 3, 3), "f4"))
"""
PACKED_CONVOLUTION = """
import numpy as np, refnet
from refnet.emulator import sanitize
with sanitize():
    refnet.Conv2d(2, 2, 3).astype("f2").on("cuda")(np.ones((2, 3, 3), "f2"))
"""
ONE_ROW = """
import numpy as np, refnet
from refnet.cuda.tuned.matmul import matmul
from refnet.emulator import sanitize
with sanitize():
    matmul(*(refnet.cuda.to_device(np.ones(shape, "f4")) for shape in [(1, 256), (256, 8)]))
"""
DECODING = """
import numpy as np, refnet
from refnet.cuda.tuned.decoding import cached_attention
from refnet.emulator import sanitize
q, keys = (refnet.cuda.to_device(np.ones((1, n, 64), "f4")) for n in (1, 40))
with sanitize():
    cached_attention(q, keys, keys, 40, 1.0)
"""
POOLING = """
import numpy as np, refnet
from refnet.emulator import sanitize
with sanitize():
    refnet.MaxPool2d(2).on("cuda")(np.ones((1, 64, 64), "f4"))
"""
SCRIPTS = {
    "decoding.py": DECODING,
    "image_tiles.py": POOLING,
    "implicit_gemm.py": CONVOLUTION,
    "matvec.py": ONE_ROW,
    "score_tiles.py": ATTENTION,
    "tensor_core_implicit_gemm.py": PACKED_CONVOLUTION,
}
# Each mutant takes seconds, since it starts from an empty cache.
IN_CI = ("reduce.py",)
USERS = {
    "reduce.py": "Softmax()",
    "matmul.py": "Linear(2048, 3)",
    "tensor_core_matmul.py": "Linear(2048, 3).astype('float16')",
}


def test_all_barriers_are_found():
    expected = """decoding decoding decoding image_tiles implicit_gemm matmul matvec reduce reduce
    score_tiles tensor_core_implicit_gemm tensor_core_matmul"""
    assert sorted(path.stem for path, _ in BARRIERS) == expected.split()


@pytest.mark.parametrize(("path", "number"), BARRIERS, ids=str)
@pytest.mark.thorough
@pytest.mark.exhaustive(path=[path for path, _ in BARRIERS if path.name in IN_CI])
def test_deleting_a_barrier_is_caught(path, number, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "refnet", tmp_path / "refnet")
    lines = (ROOT / path).read_text("utf-8").splitlines()
    lines[number] = ""
    (tmp_path / path).write_text("\n".join(lines), "utf-8")

    monkeypatch.chdir(tmp_path)
    environment = {"REFNET_EXECUTOR": "emulator", "REFNET_CACHE_DIR": str(tmp_path)}
    script = SCRIPTS.get(path.name) or WORK.format(USERS[path.name])
    done = python("-c", script, **environment)
    last_line = done.stderr.splitlines()[-1]
    assert "KernelError" in last_line
    assert "in a race" in last_line
    assert str(tmp_path / path) in last_line
