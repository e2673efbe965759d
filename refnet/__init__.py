"""Neural-network layers written twice: in readable NumPy and in tuned CUDA kernels."""

from refnet import cuda
from refnet.layers.base import Layer
from refnet.layers.cross_entropy import SoftmaxCrossEntropy
from refnet.layers.dropout import Dropout
from refnet.layers.elu import ELU
from refnet.layers.glu import GLU
from refnet.layers.grn import GatedResidualNetwork
from refnet.layers.layer_norm import LayerNorm
from refnet.layers.linear import Linear
from refnet.layers.log_softmax import LogSoftmax
from refnet.layers.reduction import Reduction
from refnet.layers.registry import LAYERS, create, register
from refnet.layers.relu import ReLU
from refnet.layers.seeds import child_seed
from refnet.layers.sequential import Sequential
from refnet.layers.sigmoid import Sigmoid
from refnet.layers.softmax import Softmax
from refnet.layers.tanh import Tanh
from refnet.optim import SGD, Adam
from refnet.reading import side_by_side

__version__ = "0.1.0"

__all__ = [
    "ELU",
    "GLU",
    "LAYERS",
    "SGD",
    "Adam",
    "Dropout",
    "GatedResidualNetwork",
    "Layer",
    "LayerNorm",
    "Linear",
    "LogSoftmax",
    "ReLU",
    "Reduction",
    "Sequential",
    "Sigmoid",
    "Softmax",
    "SoftmaxCrossEntropy",
    "Tanh",
    "child_seed",
    "create",
    "cuda",
    "register",
    "side_by_side",
]
