"""A program for `refnet run`, which builds one extension and calls each of its operators."""

import sys
from pathlib import Path

import pytest
import torch
from torch.utils.cpp_extension import load

from refnet.emulator import KernelError

commands = []
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and commands.append(args[1]))

here = Path(__file__).parent
arguments = {
    "name": "ours",
    "sources": [str(here / "operators.cpp"), str(here / "kernels.cu")],
    "extra_cflags": ["-O3", "-Wall"],
    "extra_cuda_cflags": [
        *("-O3 --use_fast_math", "-arch=sm_90", "-gencode", "arch=compute_75,code=sm_75"),
        *("-Xptxas", "-v", "-DOFFSET=1"),
    ],
    "extra_include_paths": [str(here / "include")],
    "extra_ldflags": ["-lcuda", "-lcudart"],
    "build_directory": sys.argv[1],
    "is_python_module": False,
}
assert load(**arguments) == load(**arguments)  # A second copy would redefine the operators.
print(sum("-o" in command for command in commands), "builds")
ours = torch.ops.ours

for dtype in (torch.float32, torch.float16):
    sums = ours.row_sums(torch.arange(6, dtype=dtype, device="cuda").view(2, 3))
    assert (sums.tolist(), sums.dtype, sums.is_cuda) == ([3, 12], dtype, True)

host, card = torch.arange(4.0), torch.arange(4.0).cuda()
assert ours.scaled(card, 4).tolist() == [1, 4, 7, 10]
assert ours.says_cuda(card) == ours.says_cuda(card[:0].clone()) == [1] * 6
assert ours.says_cuda(host) == [0] * 6
assert [x.is_cuda for x in ours.moved(card)] == [True, False, True, True, True, True, False]
assert [x.is_cuda for x in ours.moved(host)] == [True, False, True, False, False, False, False]
assert [x.tolist() for x in ours.moved(card)[:4]] == [[0, 1, 2, 3]] * 4
assert ours.moved(card)[0].data_ptr() == card.data_ptr()
assert ours.warp_size(0) == 32
with pytest.raises(RuntimeError, match="CUDA error: invalid device ordinal"):
    ours.warp_size(1)

line = r"(?s)kernels.cu:16 `y\[threadIdx.x\] = FACTOR.*"
with pytest.raises(KernelError, match=line + "out of bounds: element 4 of 'x', which has 4"):
    ours.scaled(card, 5)
with pytest.raises(KernelError, match=line + "'x', which is a host pointer"):
    ours.scaled(host, 4)
with pytest.raises(KernelError, match=r"kernels.cu:28 .* launch of kernel scale is refused"):
    ours.scaled(card, 2048)

torch.cuda.synchronize()
with torch.cuda.stream(torch.cuda.Stream()):
    assert ours.row_sums(torch.ones(1, 2, device="cuda")).tolist() == [2]
    with pytest.raises(KernelError, match=r"scale in the default stream reads .* in a race"):
        ours.scaled(card, 4)
