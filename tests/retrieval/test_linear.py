"""Packed matrices against the stock layers that they replace."""

import pytest
import torch
import transformers

from xinf.model.embedding.linear import PackedLinear, pack_linears

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="only x86 packs"
)

SIZES = {"vocab_size": 50, "hidden_size": 36, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("network", "config"),
    [
        (transformers.BertModel, {"intermediate_size": 70}),
        (transformers.AlbertModel, {"intermediate_size": 70}),  # its layers are one
        (transformers.MPNetModel, {"intermediate_size": 70}),
        (transformers.DebertaV2Model, {"intermediate_size": 70}),
        (transformers.T5EncoderModel, {"d_ff": 70}),  # no biases, and it reads a matrix's dtype
    ],
)
def test_a_packed_network_gives_the_stock_ones_states(network, config):
    torch.manual_seed(0)
    model = network(network.config_class(**SIZES, **config)).eval()
    batches = [torch.randint(2, 50, shape) for shape in ((1, 1), (3, 7), (40, 30))]
    with torch.inference_mode():
        expected = [model(ids).last_hidden_state for ids in batches]
    pack_linears(model)
    assert not any(type(layer) is torch.nn.Linear for layer in model.modules())
    with torch.inference_mode():
        found = [model(ids).last_hidden_state for ids in batches]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


def test_a_matrix_can_still_be_read():
    stock = torch.nn.Linear(37, 70)
    assert torch.equal(PackedLinear(stock).weight, stock.weight)


def test_other_precisions_stay_stock():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4, dtype=torch.bfloat16))
    pack_linears(model)
    assert type(model[0]) is torch.nn.Linear
