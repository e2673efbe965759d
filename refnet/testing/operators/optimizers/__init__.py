"""The oracle's specs for an optimiser's step and for gradient clipping.

They are not layers, and not in the registry. Each is dressed as a layer with a forward pass alone,
so that the oracle's cases, tolerances, hints and exports serve it too.
"""

from refnet.testing.operators.optimizers import adam, clipping, sgd

SPECS = {spec.name: spec for spec in (adam.ADAM, adam.ADAMW, clipping.SPEC, sgd.SPEC)}
