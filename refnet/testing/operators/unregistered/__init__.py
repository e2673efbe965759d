"""The specs of what is not a layer in the registry: optimisers' steps, clipping and `matmul`.

Each is dressed as a layer, so that the oracle's cases, tolerances, hints and exports serve it too.
"""

from refnet.testing.operators.unregistered import adam, clipping, matmul, sgd

SPECS = [matmul.SPEC, adam.ADAM, adam.ADAMW, clipping.SPEC, sgd.SPEC]
