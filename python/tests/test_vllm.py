"""The plugin for vLLM, against a fake. `scripts/full-check vllm` runs the real one."""

import dataclasses
import functools
import os
import subprocess
import sys

import coc_ops
import pytest
import ranks


@pytest.fixture
def vllm(monkeypatch):
    monkeypatch.setenv("COC_VLLM", "1")
    import fake_vllm

    fake_vllm.install()
    yield fake_vllm
    for name in list(sys.modules):
        if sys.modules[name] is fake_vllm or name == "coc_ops._vllm._linear":
            del sys.modules[name]
    vars(coc_ops._vllm).pop("_linear", None)


def hooks(vllm):
    return dict(vars(vllm.RowParallelLinear)), vllm.tensor_model_parallel_all_reduce, vllm.compile_factors()


def two_groups(rank, store):
    import fake_vllm as vllm
    import torch.distributed as dist

    vllm.install()
    without = vllm.compile_factors()
    vllm.load_general_plugins()
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=3)
    import vllm_layers

    # The second group is not the world, and has other ranks in the same places as the first.
    keys = [without]
    for members in ([0, 1], [1, 2]):
        group = dist.new_group(members)
        if rank in members:
            vllm.tp_group = vllm.GroupCoordinator(group)
            vllm_layers.check_layers()
            assert vllm.compile_factors() not in keys
            keys.append(vllm.compile_factors())
    dist.barrier()
    dist.destroy_process_group()


def test_each_kind_of_layer_sums_over_its_own_group(tmp_path):
    ranks.run(two_groups, 3, str(tmp_path / "store"), COC_VLLM="On", GLOO_SOCKET_IFNAME="lo")


@pytest.mark.parametrize("value", ["", "0", "Off"])
def test_it_changes_nothing_while_it_is_off(vllm, monkeypatch, value):
    monkeypatch.setenv("COC_VLLM", value)
    before = hooks(vllm)
    vllm.load_general_plugins()
    assert hooks(vllm) == before


def test_it_imports_neither_vllm_nor_pytorch_while_it_is_off():
    code = "import coc_ops._vllm as it, sys; it.register(); assert not {'torch', 'vllm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "COC_VLLM": ""}, check=True, timeout=60)


def test_it_can_be_loaded_twice(vllm):
    without = hooks(vllm)
    vllm.load_general_plugins()
    once = hooks(vllm)
    vllm.plugins_loaded = False
    vllm.load_general_plugins()
    assert hooks(vllm) == once != without


def with_an_option(self, input_):
    return self.scatter_results


def with_an_argument(self, input_, residual=None):
    return input_


@dataclasses.dataclass
class WithSequenceParallelism:
    enable_sp: bool = False


@pytest.mark.parametrize(
    ("target", "value", "reason"),
    [
        ("RowParallelLinear.forward", with_an_option, "vLLM 0.36.0: .* also uses scatter_results"),
        ("RowParallelLinear.forward", with_an_argument, r"takes \(self, input_, residual=None\)"),
        ("RowParallelLinear.forward", lambda self, input_: self.bias, "does not use input_is_parallel"),
        ("RowParallelLinear.forward", functools.partial(with_an_option), "forward is not a plain function"),
        ("RowParallelLinearWithLoRA.forward", with_an_argument, "does not use tensor_model_parallel_all"),
        ("UnquantizedLinearMethod.process_weights_after_loading", with_an_argument, "_cpu_skip_gemm"),
        ("GroupCoordinator", object(), "GroupCoordinator.__init__ is not a plain function"),
        ("RowParallelLinearWithLoRA", None, "RowParallelLinearWithLoRA.forward cannot be imported"),
        ("RowParallelLinear.process_weights_after_loading", with_an_argument, "of its own"),
        ("finalize_model_weights", with_an_argument, "does not use process_weights_after_loading"),
        ("compile_factors", lambda: {"other": 1}, "compile_factors does not use environment_variables"),
        ("PassConfig", WithSequenceParallelism, "sequence-parallel pass"),
        ("VLLM_BATCH_INVARIANT", True, "cannot be used with VLLM_BATCH_INVARIANT"),
    ],
)
def test_unknown_hooks_stop_every_engine_and_nothing_is_changed(vllm, monkeypatch, target, value, reason):
    monkeypatch.setattr(f"fake_vllm.{target}", value, raising=False)
    before = hooks(vllm)
    for _ in range(2):
        with pytest.raises(coc_ops.Error, match=reason) as raised:
            vllm.load_general_plugins()
        assert raised.value.kind == "unsupported"
    assert hooks(vllm) == before


def test_a_bad_value_is_refused_by_name(vllm, monkeypatch):
    monkeypatch.setenv("COC_VLLM", "2")
    with pytest.raises(ValueError, match="COC_VLLM must be one of"):
        vllm.load_general_plugins()
