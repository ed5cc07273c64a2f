"""Checks each kind of row-parallel linear under the plugin, on a rank of vLLM or of its fake."""

import itertools
from unittest import mock

import coc_ops.torch
import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import RowParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights

K, N, MOST_TOKENS = 16, 6, 128


class Subclass(RowParallelLinear):
    """As vllm-ascend's layer does, it adds a keyword and then calls vLLM's forward."""

    def forward(self, input_, is_prefill=True):
        return super().forward(input_)


class OwnFormat(UnquantizedLinearMethod):
    """It keeps the weight in an order that only its own kernel knows."""

    def process_weights_after_loading(self, layer):
        layer.weight.data = layer.weight.flip(1)

    def apply(self, layer, x, bias=None):
        return torch.nn.functional.linear(x, layer.weight.flip(1), bias)


def integers(*shape):
    """Every dtype holds their products and sums exactly."""
    return torch.randint(-3, 4, shape).double()


def check_layer(
    rows=(5,), dtype=torch.float32, kind=RowParallelLinear, method=None, compiled=False, **options
):
    group = get_tp_group()
    context = coc_ops.torch.context(group.device_group)
    layer = kind(K, N, params_dtype=dtype, **options)
    layer.quant_method = method or layer.quant_method
    own = coc_ops.row_block(K, layer.tp_size, layer.tp_rank)
    sums = layer.reduce_results and layer.tp_size > 1
    run = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager") if compiled else layer
    # The second weight is loaded over the first, as after a sleep or a step of training.
    for _ in range(2 if sums else 1):
        x, weight, bias = integers(*rows, K), integers(N, K), integers(N)
        layer.weight.data.copy_(weight[:, own])
        if layer.bias is not None:
            layer.bias.data.copy_(bias)
        layer.quant_method.process_weights_after_loading(layer)
        finalize_model_weights(layer)
        before = context.flops(), group.device_communicator.sums
        output = run((x[..., own] if layer.input_is_parallel else x).to(dtype))

        if layer.return_bias:
            output, returned = output
            assert returned is (layer.bias if layer.skip_bias_add else None), options
        expected = x @ weight.T if sums else x[..., own] @ weight[:, own].T
        if layer.bias is not None and not layer.skip_bias_add:
            expected += bias
        torch.testing.assert_close(output, expected.to(dtype), rtol=0, atol=0, msg=f"{options}: {{}}".format)
        flops = 2 * x[..., own].numel() * N if sums and method is None else 0
        assert (context.flops(), group.device_communicator.sums) == (before[0] + flops, before[1]), options


def check_reserving():
    """A load reserves once for each kind of layer that sums, and a reload not at all."""
    kinds = [{}, {}, {"bias": False}, {"disable_tp": True}, {"bias": False, "reduce_results": False}]
    kinds += [{"skip_bias_add": True}, {"params_dtype": torch.bfloat16}]
    model = torch.nn.ModuleList(RowParallelLinear(K, N + 1, **options) for options in kinds)
    model.append(RowParallelLinear(K, N + 2))
    model[-1].quant_method = OwnFormat()

    def spy(name):
        return mock.patch.object(
            coc_ops.Context, name, autospec=True, side_effect=getattr(coc_ops.Context, name)
        )

    with spy("reserve") as fused, spy("reserve_collective") as plain:
        for _ in range(2):
            finalize_model_weights(model)
    shape = N + 1, K // get_tp_group().world_size
    found = [(it.args[2].shape, it.args[3], it.args[4] is not None) for it in fused.call_args_list]
    assert found == [(shape, MOST_TOKENS, has_bias) for has_bias in (True, False, True)]
    assert [it.args[2].dtype for it in fused.call_args_list] == [torch.float32] * 2 + [torch.bfloat16]
    found = {(it.args[2].shape[1], it.args[2].dtype) for it in plain.call_args_list}
    assert found == {(N + 1, torch.float32), (N + 1, torch.bfloat16), (N + 2, torch.float32)}
    assert {it.args[3] for it in plain.call_args_list} == {MOST_TOKENS}


@torch.no_grad()
def check_layers():
    check_reserving()
    torch.manual_seed(0)
    names = "bias", "input_is_parallel", "skip_bias_add", "reduce_results", "return_bias", "disable_tp"
    for values in itertools.product((True, False), repeat=len(names)):
        options = dict(zip(names, values))
        # vLLM refuses to add a bias to a partial sum.
        if options["reduce_results"] or options["skip_bias_add"] or not options["bias"]:
            check_layer(**options)
            check_layer(method=OwnFormat(), **options)
    for method in (None, OwnFormat()):
        for dtype in (torch.float16, torch.bfloat16):
            check_layer(dtype=dtype, method=method)
        for rows in ((), (0,), (2, 3)):
            check_layer(rows, method=method)
        check_layer(kind=Subclass, method=method)
        check_layer(method=method, compiled=True, input_is_parallel=False)

    # Some models turn a layer's sum on or off after they have made it.
    size = get_tp_group().world_size
    for at_first in (True, False):
        layer = RowParallelLinear(K, N, bias=False, reduce_results=at_first, return_bias=False)
        layer.weight.data.fill_(1)
        layer.quant_method.process_weights_after_loading(layer)
        layer.reduce_results = not at_first
        assert layer(torch.ones(1, K // size)).tolist() == [[K // size if at_first else K] * N]
