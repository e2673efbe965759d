"""Neural-network layers written twice: in readable NumPy and in tuned CUDA kernels."""

from refnet import cuda
from refnet.layers.attention import Attention
from refnet.layers.base import Layer
from refnet.layers.cross_entropy import SoftmaxCrossEntropy
from refnet.layers.dropout import Dropout
from refnet.layers.elu import ELU
from refnet.layers.embedding import Embedding
from refnet.layers.gate_add_norm import GateAddNorm
from refnet.layers.gelu import GELU
from refnet.layers.glu import GLU
from refnet.layers.grn import GatedResidualNetwork
from refnet.layers.interpretable_attention import InterpretableMultiHeadAttention
from refnet.layers.layer_norm import LayerNorm
from refnet.layers.linear import Linear
from refnet.layers.log_softmax import LogSoftmax
from refnet.layers.lstm import LSTM
from refnet.layers.quantile_loss import QuantileLoss
from refnet.layers.reduction import Reduction
from refnet.layers.registry import LAYERS, create, register
from refnet.layers.relu import ReLU
from refnet.layers.rms_norm import RMSNorm
from refnet.layers.seeds import child_seed
from refnet.layers.sequential import Sequential
from refnet.layers.sigmoid import Sigmoid
from refnet.layers.silu import SiLU
from refnet.layers.softmax import Softmax
from refnet.layers.tanh import Tanh
from refnet.layers.tft.model import TemporalFusionTransformer
from refnet.layers.variable_selection import VariableSelectionNetwork
from refnet.optim import SGD, Adam, clip_by_global_norm
from refnet.reading import side_by_side

__version__ = "0.1.0"

__all__ = [
    "ELU",
    "GELU",
    "GLU",
    "LAYERS",
    "LSTM",
    "SGD",
    "Adam",
    "Attention",
    "Dropout",
    "Embedding",
    "GateAddNorm",
    "GatedResidualNetwork",
    "InterpretableMultiHeadAttention",
    "Layer",
    "LayerNorm",
    "Linear",
    "LogSoftmax",
    "QuantileLoss",
    "RMSNorm",
    "ReLU",
    "Reduction",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "SoftmaxCrossEntropy",
    "Tanh",
    "TemporalFusionTransformer",
    "VariableSelectionNetwork",
    "child_seed",
    "clip_by_global_norm",
    "create",
    "cuda",
    "register",
    "side_by_side",
]
