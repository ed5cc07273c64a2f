"""`coc_ops.mindspeed.install()`, on a package that is laid out and imports as MindSpeed does."""

import importlib
import sys
import types

import coc_ops
import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

REPLACED = "mindspeed.ops.lcal_functional"
LAYERS = "mindspeed.core.coc_parallel_linears_sequence_parallel_fused"
LAYER = """
import torch

class Layer(torch.autograd.Function):
    @staticmethod
    def forward(node, x, weight):
        from mindspeed.ops.lcal_functional import coc_ops
        node.weight = weight
        return coc_ops.all_gather_matmul(x, weight, x.new_empty(len(x), len(weight)))

    @staticmethod
    def backward(node, grad):
        from mindspeed.ops.lcal_functional import coc_ops
        grad_x = grad.new_empty(len(grad), node.weight.shape[1])
        return coc_ops.matmul_reduce_scatter(grad, node.weight, grad_x, bias=None), None
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    files = {"mindspeed.__init__": "", "mindspeed.ops.__init__": "", REPLACED: "coc_ops = 'theirs'"}
    for name, text in {**files, LAYERS: LAYER, "mindspeed.core.other": LAYER}.items():
        path = tmp_path / f"{name.replace('.', '/')}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in [name for name in sys.modules if name.partition(".")[0] == "mindspeed"]:
        del sys.modules[name]


@pytest.fixture
def megatron(monkeypatch):
    group = dist.ProcessGroup(dist.HashStore(), 0, 1)
    state = types.SimpleNamespace(get_tensor_model_parallel_group=lambda: group)
    monkeypatch.setattr(coc_ops.mindspeed, "_parallel_state", lambda: state)


@pytest.mark.parametrize("before", ["sys", "mindspeed", "mindspeed.ops", LAYERS])
@pytest.mark.parametrize(
    "statement",
    [
        f"from {REPLACED} import coc_ops as found, CoCConfig, TP2DConfig, CoCOperations",
        f"import {REPLACED}; found = {REPLACED}.coc_ops",
        "from mindspeed.ops import lcal_functional; found = lcal_functional.coc_ops",
    ],
)
def test_every_form_of_import_gives_our_ops(package, before, statement):
    importlib.import_module(before)
    for _ in range(2):
        coc_ops.mindspeed.install()
        names = {}
        exec(statement, names)  # noqa: S102
        assert names["found"] is coc_ops.mindspeed.coc_ops


def test_mindspeed_may_come_onto_the_path_later(package):
    sys.path.remove(str(package))
    coc_ops.mindspeed.install()
    sys.path.insert(0, str(package))
    from mindspeed.ops import lcal_functional

    assert lcal_functional is coc_ops.mindspeed


def test_it_is_too_late_once_mindspeeds_own_module_is_imported(package):
    theirs = importlib.import_module(REPLACED)
    with pytest.raises(RuntimeError, match="imported already.*top of the program"):
        coc_ops.mindspeed.install()
    assert sys.modules[REPLACED] is sys.modules["mindspeed.ops"].lcal_functional is theirs


def test_a_mindspeed_that_cannot_be_imported_is_left_as_it_was(package):
    (package / "mindspeed/__init__.py").write_text("import a_missing_adaptor")
    with pytest.raises(ModuleNotFoundError, match="a_missing_adaptor"):
        coc_ops.mindspeed.install()
    assert REPLACED not in sys.modules


@pytest.mark.parametrize("stated", ["", "kn", "linear"])
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_its_layers_are_right_with_square_weights(package, megatron, monkeypatch, stated, reentrant):
    monkeypatch.setenv("COC_SQUARE_WEIGHTS", stated)
    coc_ops.mindspeed.install()
    layer, values = importlib.import_module(LAYERS).Layer, torch.arange(16.0).view(4, 4)

    def block(x, weight):
        return layer.apply(x, weight).square()

    for weight in (values, values.t(), values[:3]):
        x = values[:2].remainder(3).requires_grad_()
        y = block(x, weight) if reentrant is None else checkpoint(block, x, weight, use_reentrant=reentrant)
        y.sum().backward()
        expected = (x @ weight.t()).square()
        assert torch.equal(y, expected)
        assert torch.equal(x.grad, *torch.autograd.grad(expected.sum(), x))


def test_any_other_caller_must_still_state_a_square_weights_layout(package, megatron):
    coc_ops.mindspeed.install()
    with pytest.raises(ValueError, match="square.*COC_SQUARE_WEIGHTS"):
        importlib.import_module("mindspeed.core.other").Layer.apply(torch.ones(2, 4), torch.ones(4, 4))
