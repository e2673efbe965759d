"""Neural-network layers written twice: in readable NumPy and in tuned CUDA kernels.

`LAYERS` is the registry: a dict of the layers' classes, by the names that `create` takes.
"""

from refnet import cuda
from refnet.core.gradients import clip_by_global_norm
from refnet.core.layer import Layer
from refnet.core.registry import LAYERS, create, register
from refnet.core.seeds import child_seed
from refnet.core.tape import Tape
from refnet.layers.attention import Attention
from refnet.layers.avg_pool2d import AvgPool2d
from refnet.layers.batch_norm2d import BatchNorm2d
from refnet.layers.conv2d import Conv2d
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
from refnet.layers.max_pool2d import MaxPool2d
from refnet.layers.multihead_attention import MultiheadAttention
from refnet.layers.quantile_loss import QuantileLoss
from refnet.layers.reduction import Reduction
from refnet.layers.relu import ReLU
from refnet.layers.rms_norm import RMSNorm
from refnet.layers.rotary import RotaryEmbedding
from refnet.layers.sequential import Sequential
from refnet.layers.sigmoid import Sigmoid
from refnet.layers.silu import SiLU
from refnet.layers.softmax import Softmax
from refnet.layers.swiglu import SwiGLU
from refnet.layers.tanh import Tanh
from refnet.layers.variable_selection import VariableSelectionNetwork
from refnet.models.gpt2 import GPT2
from refnet.models.llama import Llama
from refnet.models.loading import load_pretrained
from refnet.models.resnet import ResNet
from refnet.models.tft.model import TemporalFusionTransformer
from refnet.optim import SGD, Adam, AdamW
from refnet.reading import side_by_side

__version__ = "0.1.0"

__all__ = [
    "ELU",
    "GELU",
    "GLU",
    "GPT2",
    "LAYERS",
    "LSTM",
    "SGD",
    "Adam",
    "AdamW",
    "Attention",
    "AvgPool2d",
    "BatchNorm2d",
    "Conv2d",
    "Dropout",
    "Embedding",
    "GateAddNorm",
    "GatedResidualNetwork",
    "InterpretableMultiHeadAttention",
    "Layer",
    "LayerNorm",
    "Linear",
    "Llama",
    "LogSoftmax",
    "MaxPool2d",
    "MultiheadAttention",
    "QuantileLoss",
    "RMSNorm",
    "ReLU",
    "Reduction",
    "ResNet",
    "RotaryEmbedding",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "SoftmaxCrossEntropy",
    "SwiGLU",
    "Tanh",
    "Tape",
    "TemporalFusionTransformer",
    "VariableSelectionNetwork",
    "child_seed",
    "clip_by_global_norm",
    "create",
    "cuda",
    "load_pretrained",
    "register",
    "side_by_side",
]
