"""The Temporal Fusion Transformer and its parts against the tft-torch package, in float64."""

import re
import warnings

import pytest

import refnet
from tests.helpers import assert_close, run

WIDTH, HEADS, BATCH, HISTORY, HORIZON = 8, 2, 2, 4, 3
# Our name for each input, theirs, the axes before the variables, and the model's option.
GROUPS = [
    ("past_numeric", "historical_ts_numeric", (BATCH, HISTORY), 2),
    ("past_categorical", "historical_ts_categorical", (BATCH, HISTORY), (3,)),
    ("future_numeric", "future_ts_numeric", (BATCH, HORIZON), 1),
    ("future_categorical", "future_ts_categorical", (BATCH, HORIZON), (2, 5)),
    ("static_numeric", "static_feats_numeric", (BATCH,), 1),
    ("static_categorical", "static_feats_categorical", (BATCH,), (4, 2)),
]
OUR_GROUP = {"static": "static.inputs", "historical_ts": "past", "future_ts": "future"}
RENAMES = [
    (r"\.module|_l0", ""),
    (r"^(static|\w+_ts)_selection", lambda match: f"{OUR_GROUP[match[1]]}.selection"),
    ("flattened_grn", "scorer"),
    ("single_variable_grns", "transforms"),
    ("static_encoder_selection", "static.contexts.0"),
    ("static_encoder_sequential_state_init", "static.contexts.1"),
    ("static_encoder_sequential_cell_init", "static.contexts.2"),
    ("static_encoder_enrichment", "static.contexts.3"),
    ("past_lstm", "recurrence.encoder"),
    ("future_lstm", "recurrence.decoder"),
    ("post_lstm_gating", "recurrence.gate"),
    ("static_enrichment_grn", "fusion.enrichment"),
    ("multihead_attn", "fusion.attention"),
    ("post_attention_gating", "fusion.attention_gate"),
    ("pos_wise_ff_grn", "fusion.feed_forward"),
    ("pos_wise_ff_gating", "fusion.output_gate"),
    ("output_layer", "output"),
    (r"\bw_q", "query"),
    (r"\bw_k", "key"),
    (r"\bw_v", "value"),
    ("skip_layer", "skip"),
    ("context_projection", "context"),
    (r"\bgate\.fc1", "glu.gate"),
    (r"\bgate\.fc2", "glu.value"),
    ("layernorm", "norm"),
]


def our_name(theirs, model):
    if match := re.match(r"(static|\w+_ts)_transform\.(\w+?)_transform\D+(\d+)\.(\w+)", theirs):
        group, kind, position, key = OUR_GROUP[match[1]], match[2], int(match[3]), match[4]
        if kind == "categorical":  # ours are numbered on from the numeric ones
            position += getattr(model, f"{group.partition('.')[0]}_numeric")
        return f"{group}.embeddings.{position}.{key}"
    for pattern, replacement in RENAMES:
        theirs = re.sub(pattern, replacement, theirs)
    return theirs


def assert_same_model(torch, ours, theirs, inputs, call, device):
    """Copies their weights, and compares the output and every gradient. Gives our layer."""
    theirs = theirs.double().eval()
    with torch.no_grad():  # or every layer norm would have weight 1, and some GRNs would be twins
        for param in theirs.parameters():
            param += 0.3 * torch.randn_like(param)
    params = {our_name(name, ours): param for name, param in theirs.named_parameters()}
    ours = ours.astype("float64")
    ours.load_params({name: param.detach().numpy() for name, param in params.items()})
    ours = ours.on(device)

    tensors = [x if x is None else torch.tensor(x, requires_grad=x.dtype == float) for x in inputs]
    expected = call(*tensors)
    dy = torch.randn_like(expected)
    expected.backward(dy)
    y, dinputs, grads = run(ours, *inputs, dy=dy.numpy())

    assert_close(y, expected.detach().numpy(), rtol=0, atol=1e-9)
    for dx, x in zip(dinputs, tensors, strict=True):
        assert (dx is None) == (x is None or x.grad is None)
        if dx is not None:
            assert_close(dx, x.grad.numpy(), rtol=0, atol=1e-9)
    for name, param in params.items():
        assert_close(grads[name], param.grad.numpy(), rtol=0, atol=1e-9)
    return ours


@pytest.fixture(autouse=True)
def _seeded(torch):
    torch.manual_seed(0)


def their_model(tft, options):
    from omegaconf import OmegaConf

    props = {}
    for name, option in options.items():
        name = name.replace("past", "historical")
        props[f"num_{name}"] = option if isinstance(option, int) else len(option)
        if not isinstance(option, int):
            props[f"{name}_cardinalities"] = list(option)
    model = {"attention_heads": HEADS, "dropout": 0.1, "lstm_layers": 1, "state_size": WIDTH}
    config = {
        "data_props": props,
        "model": model | {"output_quantiles": [0.1, 0.5, 0.9]},
        "task_type": "regression",
        "target_window_start": None,
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "dropout option adds dropout")
        return tft.TemporalFusionTransformer(OmegaConf.create(config))


@pytest.mark.parametrize(
    ("device", "absent"),
    [
        ("cpu", ()),
        ("cuda", ()),
        ("cpu", ("past_categorical", "future_categorical", "static_categorical")),
        ("cpu", ("past_numeric", "future_numeric", "static_numeric")),
    ],
)
def test_the_whole_model(torch, tft, absent, device, rng):
    options = {name: option for name, _, _, option in GROUPS if name not in absent}
    inputs = [
        None
        if name in absent
        else rng.normal(size=(*axes, option))
        if isinstance(option, int)
        else rng.integers(0, option, (*axes, len(option)))
        for name, _, axes, option in GROUPS
    ]
    theirs, results = their_model(tft, options), {}

    def call(*tensors):
        batch = {group[1]: x for group, x in zip(GROUPS, tensors, strict=True) if x is not None}
        results.update(theirs(batch))
        return results["predicted_quantiles"]

    ours = refnet.TemporalFusionTransformer(WIDTH, heads=HEADS, **options)
    ours = assert_same_model(torch, ours, theirs, inputs, call, device)
    names = "static_weights historical_selection_weights future_selection_weights attention_scores"
    for got, name in zip(ours.explain(ours.forward(*inputs)[1]), names.split(), strict=True):
        assert_close(got, results[name].detach().numpy(), rtol=0, atol=1e-9)


def test_gate_add_norm(torch, tft, device, rng):
    theirs = tft.GateAddNorm(5)
    inputs = list(rng.normal(size=(2, 2, 3, 5)))
    assert_same_model(torch, refnet.GateAddNorm(5), theirs, inputs, theirs, device)


def test_variable_selection(torch, tft, rng):
    ours = refnet.VariableSelectionNetwork(3, 4, context_dim=2)
    theirs = tft.VariableSelectionNetwork(4, 3, 4, 0.1, context_dim=2)
    inputs = [rng.normal(size=(5, 3, 4)), rng.normal(size=(5, 2))]
    assert_same_model(torch, ours, theirs, inputs, lambda x, c: theirs(x.flatten(1), c)[0], "cpu")


def test_interpretable_attention_with_no_mask(torch, tft, device, rng):
    ours = refnet.InterpretableMultiHeadAttention(4, heads=3)
    theirs = tft.InterpretableMultiHeadAttention(4, 3)
    inputs = [rng.normal(size=(2, steps, 4)) for steps in (5, 3, 3)]
    assert_same_model(torch, ours, theirs, inputs, lambda *qkv: theirs(*qkv)[0], device)
