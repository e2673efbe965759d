"""PyTorch references as NumPy formulas. The expected values are PyTorch's own."""

import copy
import inspect

import numpy as np
import pytest

from refnet.testing import Op, assert_matches, check_implementation
from refnet.testing.numerics.tracing.array import Traced
from refnet.testing.numerics.tracing.trace import Node, Trace
from tests.peers.conftest import peer

torch = peer("torch")
nn, F = torch.nn, torch.nn.functional

from refnet.testing.numerics.lowering import lowered  # noqa: E402 (it needs PyTorch)

TABLE = torch.linspace(-1, 1, 6)
LABELS = torch.tensor([[0, 5, 2, 2], [1, -100, 3, 0]])
ROWS = torch.tensor([3, 0, 3, 1])
INDEX = ROWS[:, None].expand(4, 6)
BAND = torch.ones(4, 4).tril().triu(-1).bool()


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


def parts(y):
    return [x for part in y for x in parts(part)] if isinstance(y, tuple | list) else [y]


def followed(formula, arrays, dys=()):
    """The values that NumPy's rules give, and the gradients that refnet derives from them."""
    trace, nodes = Trace(is_recording=bool(dys)), [Node(x.shape) for x in arrays]
    with np.errstate(all="ignore"):
        ys = parts(formula(*map(Traced, [trace] * len(nodes), arrays, [False] * len(nodes), nodes)))
        seeds = [(y.node, dy) for y, dy in zip(ys, dys, strict=False)]
        return [y.value for y in ys], trace.gradients(seeds, nodes)


def assert_agrees(reference, arrays, same=None):
    formula, params = lowered(reference)
    same = same or reference
    leaves = [torch.tensor(x, requires_grad=True) for x in arrays]
    if params:
        same = copy.deepcopy(same).double()
    ys = parts(same(*(x.clone() for x in leaves)))
    leaves += same.parameters() if params else []
    dys = normal(*(y.shape for y in ys))
    sum((y * torch.tensor(dy)).sum() for y, dy in zip(ys, dys, strict=True)).backward()

    arrays = [*arrays, *(x.astype(float) for x in params.values())]
    values, gradients = followed(formula, arrays, dys)
    for got in (values, parts(formula(*arrays))):
        for part, y in zip(got, ys, strict=True):
            np.testing.assert_allclose(part, y.detach().numpy(), 1e-10, 1e-12, strict=True)
    for gradient, leaf in zip(gradients, leaves, strict=True):
        np.testing.assert_allclose(gradient, 0 if leaf.grad is None else leaf.grad, 1e-9, 1e-11)


def written_through_views(x, w):
    y = torch.empty(2, 6, 4, dtype=x.dtype).transpose(1, 2)
    row = y.copy_(x)[1]
    y[:, 0] = w[0]
    y[0, 1:, ::2] *= 3
    row.masked_fill_(row > 1, 0.5)
    y[y < -1] = 2
    y.diagonal(0, 1, 2).zero_()
    x += y
    return x, row, y.unsqueeze_(0)


def selective_scan(x, w):
    h, out = x.new_zeros(2, 6), torch.zeros_like(x)
    for t in range(x.shape[1]):
        h = torch.exp(-F.softplus(w[t % 4])) * h + x[:, t]
        out[:, t] = h
    return out


def experts(x, w):
    tokens = x.flatten(0, 1)
    weights, chosen = (tokens @ w.T).softmax(-1).topk(2)
    out = torch.zeros_like(tokens)
    for expert in range(chosen.max().item() + 1):
        token, slot = torch.where(chosen == expert)
        out.index_add_(0, token, tokens[token] * w[expert] * weights[token, slot, None])
    return out


def rotary(x, w=None):
    time, features = x.shape[-2:]
    frequencies = 1 / 10_000 ** (torch.arange(0, features, 2).to(x.dtype) / features)
    angles = torch.outer(torch.arange(time).type_as(x), frequencies).repeat(1, 2)
    a, b = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-b, a], -1) * angles.sin()


def rms_norm(x, weight):
    h = x.to(torch.float32)
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
    return weight * h.to(x.dtype)


def quantized(x, w=None):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round().clamp(-128, 127).to(torch.int8), scale


def without_gradients(x, w):
    with torch.no_grad():
        scale = x.abs().max()
    return x + (x.round() - x).detach() + x * scale + w.data * w


def unary(names, of=lambda x: x, library=torch):
    return lambda x, w: [getattr(library, name)(of(x)) for name in names.split()]


def binary(names, library=torch):
    return lambda x, w: [getattr(library, name)(x, w.expand_as(x)) for name in names.split()]


attention = F.scaled_dot_product_attention

# Of x, which is 2 × 4 × 6, and w, which is 4 × 6.
FUNCTIONS = [
    written_through_views,
    selective_scan,
    experts,
    rotary,
    quantized,
    without_gradients,
    unary("abs exp exp2 expm1 sin cos tan sinh cosh tanh atan asinh sign floor ceil trunc round"),
    unary("neg square reciprocal sigmoid erf erfc frac sum mean prod max min median std var norm"),
    unary("log log2 log10 log1p sqrt rsqrt asin acos atanh logit", torch.sigmoid),
    unary("relu relu6 leaky_relu elu selu celu gelu silu mish softplus softsign glu", library=F),
    unary("logsigmoid hardtanh hardswish hardshrink softshrink tanhshrink normalize", library=F),
    binary("add sub mul div maximum minimum max min atan2 hypot logaddexp remainder fmod copysign"),
    binary("mse_loss l1_loss huber_loss smooth_l1_loss cosine_similarity pairwise_distance", F),
    lambda x, w: [
        x + 0,
        x < w,
        (x >= 0) & ~(w > 1),
        x.isnan().any(),
        (x > 0).sum(1),
        x.long() // 2,
    ],
    lambda x, w: [1 - x, x.sub(w, alpha=2), 2**x, x**3, x.lerp(w, 0.3), x.addcmul(x, w, value=2)],
    lambda x, w: [x.div(w, rounding_mode=mode) + x for mode in ("floor", "trunc")],
    lambda x, w: [x.clamp(min=w), x.clamp(-1, 0.5), x.where(w > 0, 2.0), F.prelu(x, w[:, 0])],
    lambda x, w: [F.gelu(x, approximate="tanh"), F.softplus(x, 3, 2), F.elu(x, 0.3)],
    lambda x, w: [x.var((0, 2), correction=0), x.std(1, keepdim=True), *torch.var_mean(x, 1)],
    lambda x, w: [x.norm(p, 1) for p in (1, 2, 3, torch.inf, -torch.inf)] + [(0 * x).norm()],
    lambda x, w: [x.cumsum(1), x.cumprod(-1), x.logcumsumexp(2), x.logsumexp((0, 1)), x.diff()],
    lambda x, w: [x.softmax(1), x.log_softmax(0), x.amin((0, 2)), x.prod(1), *x.cummax(1)],
    lambda x, w: [x.sort(1, True), x.topk(2, 1, False), x.kthvalue(2), x.median(1), x.argsort(1)],
    lambda x, w: [x.max(1), x.min(-1, True), x.argmax(), x.argmin(1), x.sort(stable=True)],
    lambda x, w: [x + torch.searchsorted(w.sort()[0], x[0]), torch.bucketize(x, w[0].sort()[0])],
    lambda x, w: [torch.einsum("bij,kj,kl->bil", x, w, w), x @ x.mT, x @ w[0], w[0].dot(w[1])],
    lambda x, w: [F.linear(x, w, w[:, 0]), torch.addmm(w[0], w.T, w, beta=2, alpha=3)],
    lambda x, w: [x.flip(0, 2), x.roll(2, 1), x.roll(1), x.tril(-1), x.triu(2), w[0].diag()],
    lambda x, w: [x.repeat_interleave(2, 1), w.repeat_interleave(ROWS, 0), x.unfold(2, 3, 2)],
    lambda x, w: [torch.stack(x.unbind(1), -1), x.permute(2, 0, 1).reshape(3, -1), *x.split(4, 2)],
    lambda x, w: [x[x > 0], x.masked_select(w > 0), x[:, ROWS, ROWS], x.index_select(1, ROWS)],
    lambda x, w: [
        w.gather(1, ROWS.view(2, 2)),
        w.scatter(0, ROWS[None], x[0, :1, :4]),
        w.take(ROWS),
    ],
    lambda x, w: [w.scatter_add(1, INDEX, x[0]), w.index_put((ROWS,), x[0], accumulate=True)],
    lambda x, w: [w.scatter_reduce(0, INDEX, x[0], how) for how in ("sum", "mean", "amax")],
    lambda x, w: w.scatter_reduce(0, INDEX, x[0], "amin", include_self=False),
    lambda x, w: w.scatter_reduce(0, INDEX, x[0], "mean", include_self=False),
    lambda x, w: [F.embedding(ROWS, w), F.embedding(ROWS, w, 3), F.one_hot(ROWS, 6) * x],
    lambda x, w: [F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")],
    lambda x, w: [F.pad(x, (2, -1, 0, 1), value=3), F.pixel_shuffle(x[..., None], 2)],
    lambda x, w: [F.interpolate(x, 9, mode=mode) for mode in ("nearest", "linear", "area")],
    lambda x, w: [F.interpolate(x[None], (7, 5), mode=mode) for mode in ("bilinear", "bicubic")],
    lambda x, w: [x.masked_scatter(w > 0, 2 * x), x.index_copy(1, ROWS[1:], x[:, :3])],
    lambda x, w: [torch.cdist(x, 2 * w), x.sum().cumsum(0), x.sum().softmax(0), x[:, :0].sum(1)],
    lambda x, w: F.grid_sample(x[None], w.view(1, 3, 4, 2), align_corners=False),
    lambda x, w: F.fold(F.unfold(x[None], 2, padding=1), (4, 6), 2, padding=1),
    lambda x, w: [F.max_pool2d(x, 3, 2, 1, 1, True, True), F.max_pool1d(x, 2, dilation=2)],
    lambda x, w: [F.avg_pool2d(x, 3, 2, 1, True, padding) for padding in (True, False)],
    lambda x, w: [F.avg_pool1d(x, 2), F.avg_pool3d(x[None], 2, divisor_override=3)],
    lambda x, w: [F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_max_pool2d(x, (3, 4), True)],
    lambda x, w: [F.layer_norm(x, (4, 6), w, w), F.rms_norm(x, (6,), w[0], 1e-5)],
    lambda x, w: [attention(x, x, x, is_causal=True), attention(x, w, w, w[:, :4], scale=0.7)],
    lambda x, w: [attention(x, x, x, BAND), attention(x, x, x, BAND.tril(-1))],
    lambda x, w: attention(x.view(1, 4, 2, 6), *[w.view(1, 2, 2, 6)] * 2, enable_gqa=True),
    lambda x, w: [F.cross_entropy(x.mT, LABELS, reduction=r) for r in ("none", "mean", "sum")],
    lambda x, w: F.cross_entropy(x.mT, LABELS, w[0].detach().exp(), label_smoothing=0.1),
    lambda x, w: [F.cross_entropy(x[0], w.softmax(1)), F.kl_div(x, w.exp(), reduction="sum")],
    lambda x, w: F.binary_cross_entropy_with_logits(x[0], w.sigmoid()),
    lambda x, w: F.binary_cross_entropy(x[0].sigmoid(), w.sigmoid()),
    lambda x, w: x * torch.tensor([1, 2, 3, 4, 5, 6]) + torch.eye(4, 6) + F.dropout(x, 0.5, False),
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f"line {f.__code__.co_firstlineno}")
def test_a_function_has_pytorchs_values_and_gradients(function):
    assert_agrees(function, normal((2, 4, 6), (4, 6)))


class Gated(nn.Module):
    """It has tied weights, a buffer, a table from outside, and state that a call changes."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(6, 5), nn.Linear(6, 5), nn.Linear(5, 6)
        self.up.weight = self.gate.weight
        self.register_buffer("calls", torch.zeros(()))
        self.seen = []

    def forward(self, x):
        self.calls += 1
        self.seen.append(x.shape)
        return self.down(F.silu(self.gate(x)) * self.up(x)) * self.calls + TABLE


def with_statistics(norm):
    norm(3 * torch.rand(5, 4, 6))
    return norm


MODULES = {
    "gated": (Gated, (3, 6)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 4, padding="same", dilation=2), (4, 9)),
    "conv2d": (lambda: nn.Conv2d(4, 6, (2, 3), (2, 1), (1, 2), (1, 2), groups=2), (2, 4, 5, 6)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2, padding=1, padding_mode="reflect"), (1, 2, 3, 4, 5)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, (2, 3), 1, 1, 2, dilation=2), (2, 4, 3, 4)),
    "batch norm": (lambda: with_statistics(nn.BatchNorm1d(4)), (3, 4, 6)),
    "batch norm, eval": (lambda: with_statistics(nn.BatchNorm1d(4)).eval(), (3, 4, 6)),
    "instance norm": (lambda: nn.InstanceNorm1d(4, affine=True), (3, 4, 6)),
    "group norm": (lambda: nn.GroupNorm(2, 4), (3, 4, 6)),
    "lstm": (lambda: nn.LSTM(6, 3, 2, bidirectional=True), (3, 2, 6)),
    "gru": (lambda: nn.GRU(6, 3, batch_first=True), (2, 3, 6)),
    "encoder": (lambda: nn.TransformerEncoderLayer(6, 2, 8, batch_first=True).eval(), (2, 3, 6)),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_has_pytorchs_values_and_gradients_and_is_left_as_it_was(name):
    torch.manual_seed(0)
    make, shape = MODULES[name]
    module = make()
    before = copy.deepcopy(module)
    assert_agrees(module, normal(shape))
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(x.grad is None for x in module.parameters())
    assert (module.training, getattr(module, "seen", [])) == (before.training, [])
    assert torch.get_default_dtype() == torch.float32


def test_the_parameters_are_copies_and_count_as_arguments():
    module = Gated().bfloat16()
    formula, params = lowered(module)
    assert list(params) == ["gate.weight", "gate.bias", "up.bias", "down.weight", "down.bias"]
    assert (formula.__name__, params["up.bias"].dtype.name) == ("Gated", "bfloat16")
    params["up.bias"][:] = 7
    assert module.up.bias.max() < 1
    inspect.signature(formula).bind(*range(6))
    for count in (5, 7):
        with pytest.raises(TypeError, match="argument"):
            inspect.signature(formula).bind(*range(count))


def test_a_cast_to_float32_rounds_nothing_and_a_table_is_in_float64():
    def cast(x):
        return x.float() * (torch.arange(6, dtype=torch.float32) / 7) + torch.arange(6) / 3

    def exact(x):
        return x * (torch.arange(6).double() / 7) + torch.arange(6).double() / 3

    assert_agrees(cast, normal(6), exact)
    assert lowered(cast).formula(np.ones(6, np.float32)).dtype == np.float32


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_to_16_bits_is_allowed_its_rounding(dtype):
    x = normal(50)[0].astype(np.float32)
    got = torch.tensor(x).to(dtype).float().numpy()
    op = Op(lowered(lambda x: x.to(dtype).float()).formula, "n")
    np.testing.assert_array_equal(op(x), got)
    assert_matches(op, (x,), got)
    with pytest.raises(AssertionError):
        assert_matches(Op(lowered(lambda x: x.float()).formula, "n"), (x,), got)


def test_the_default_eps_of_rms_norm_is_float32s():
    def stated(x):
        return F.rms_norm(x, (6,), eps=torch.finfo(torch.float32).eps)

    assert_agrees(lambda x: F.rms_norm(x, (6,)), [normal(6)[0] / 1000], stated)


def test_a_compiled_module_is_run_eagerly():
    module = nn.Linear(6, 2)
    assert_agrees(torch.compile(module, backend="eager"), normal((3, 6)), module)


def test_equal_elements_are_chosen_in_order():
    formula, x = lowered(lambda x: x.topk(3)[1]).formula, np.zeros(40)
    assert formula(x).tolist() == followed(formula, [x])[0][0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (rms_norm, "3 n, n"),
        (rotary, "time 8"),
        (quantized, "3 n"),
        (lambda x: F.gelu(x) + F.logsigmoid(x), "3 n"),
        (lambda x, y: F.cross_entropy(x, y), "3 n, 3: index below n"),
        (lambda q, k: attention(q, k, k, is_causal=True), "1 2 5 n, 1 2 5 n"),
    ],
)
def test_pytorch_in_float32_is_within_the_tolerances(function, shapes):
    op = Op(lowered(function).formula, shapes)
    check_implementation(op, function, framework="torch", max_width=17).assert_ok()


def test_a_kernel_with_the_wrong_eps_is_not():
    op = Op(lowered(rms_norm).formula, "3 n, n")

    def kernel(x, weight):
        return F.rms_norm(x, x.shape[-1:], weight, 1e-5)

    assert not check_implementation(op, kernel, framework="torch", max_width=17).ok


def test_a_table_is_allowed_the_errors_of_float32():
    x = torch.tensor(normal((4000, 8))[0]).float()
    assert_matches(Op(lowered(rotary).formula, "time 8"), (x,), rotary(x))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: torch.linalg.solve(x, x + 1), "aten.linalg_solve"),
        (lambda x: x.lgamma(), "aten.lgamma"),
        (lambda x: torch.fft.rfft(x).abs(), "complex numbers"),
        (lambda x: x / x.max().item(), "Tensor.item"),
        (lambda x: x.new_tensor(x.tolist()), "Tensor.tolist"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "Tensor.numpy"),
        (lambda x: torch.tensor([x.sum(), x.mean()]), "a list of tensors in torch.tensor"),
    ],
)
def test_what_cannot_be_followed_is_named_and_needs_a_stated_tolerance(function, name):
    op, (x,) = Op(lowered(function).formula, "n n"), normal((3, 3))
    y = function(torch.tensor(x))
    with pytest.raises(TypeError, match=rf"{name}.*line \d+"):
        assert_matches(op, (x,), y)
    assert_matches(op, (x,), y, rtol=1e-9, atol=0)


def test_a_backward_of_the_users_own_is_not_ignored():
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.round())
        backward = staticmethod(lambda context, dy: dy)

    op, (x,) = Op(lowered(lambda x: StraightThrough.apply(x)).formula, "n"), normal(3)
    assert_matches(op, (x,), np.rint(x))
    with pytest.raises(TypeError, match=r"autograd\.Function.*Give the Op a backward="):
        op.backward(x, op.forward(x)[1])


def test_a_reference_under_no_grad_has_values_but_no_gradient():
    op, (x, w) = (
        Op(lowered(torch.no_grad(selective_scan)).formula, "2 t 6, 4 6"),
        normal((2, 3, 6), (4, 6)),
    )
    assert_matches(op, (x, w), selective_scan(torch.tensor(x), torch.tensor(w)))
    with pytest.raises(TypeError, match=r"no_grad.*Give the Op a backward="):
        op.backward(x, op.forward(x, w)[1])


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (nn.Dropout(), "aten.dropout, which draws"),
        (lambda x: x + torch.randn_like(x), "aten.randn_like, which draws"),
        (lambda x: attention(x, x, x, dropout_p=0.1), "attention, which draws"),
        (lambda x: x.view(torch.int32), "aten.view.dtype, which reads the bits"),
    ],
)
def test_random_numbers_and_bits_are_refused(function, name):
    with pytest.raises(TypeError, match=name):
        Op(lowered(function).formula, "n n")(np.ones((2, 2)))


def test_an_error_keeps_pytorchs_message():
    with pytest.raises(ValueError, match=r"cannot be multiplied.*Is `shapes` right"):
        Op(lowered(lambda x: F.linear(x, x.T)).formula, "m n")(np.ones((2, 3)))


@pytest.mark.parametrize(
    "reference",
    [
        nn.Linear(2, 2),
        lambda x: torch.exp(x),
        lambda x: F.softmax(x, -1),
        lambda x: x.float(),
        lambda x: x.sum(dim=0),
    ],
)
def test_pytorch_code_that_gets_arrays_is_told_of_the_framework(reference):
    with pytest.raises(TypeError, match='give framework="torch"'):
        Op(reference, "n")(np.ones(2))
