"""One rank of two under torchrun. PyTorch's and transformers' parallelism on "coc", against one whole model."""

import copy
import sys

import coc_ops.torch
import torch
import torch.distributed as dist
import transformers
from backend_checks import ours
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

FOLDER, COMPILER = sys.argv[1:]

dist.init_process_group("coc")
RANK, MESH = dist.get_rank(), init_device_mesh("cpu", (2,))
torch.manual_seed(0)
WHOLE, BATCHES = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 6)), torch.randn(2, 4, 8)


def compiled(function, fullgraph=True):
    torch.compiler.reset()
    return torch.compile(function, backend=COMPILER, fullgraph=fullgraph)


def gradients(model, x):
    model.zero_grad()
    model(x).square().mean().backward()
    grads = [parameter.grad for parameter in model.parameters()]
    return [grad.full_tensor() + 0 if isinstance(grad, DTensor) else grad.clone() for grad in grads]


def check_collectives(group):
    def step(x, weight, group):
        dist.all_reduce(x := x + dist.get_rank(group), group=group)
        x = functional.all_gather_tensor(x, 0, group) / group.size()
        return coc_ops.torch.matmul_all_reduce(
            functional.reduce_scatter_tensor(x, "sum", 0, group), weight, group=group
        )

    def with_breaks(x):
        work = dist.all_reduce(x := x * 2, group=group, async_op=True)
        dist.barrier(group)
        work.wait()
        return x + 1

    x, weight = BATCHES[0], WHOLE[0].weight.detach()
    for run in (step, compiled(step)):
        with ours(group):
            assert_close(run(x, weight, group), (4 * x + 2) @ weight.t())
    assert coc_ops.torch.context(group).flops() == 2 * (2 * x.numel() * len(weight))
    dist.barrier(group)
    with ours(group):
        assert_close(compiled(with_breaks, fullgraph=False)(x), 4 * x + 1)


def check_dtensor():
    model = parallelize_module(copy.deepcopy(WHOLE), MESH, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    for run in (model, compiled(model)):
        with ours():
            assert_close(gradients(run, BATCHES[0]), gradients(WHOLE, BATCHES[0]))


def check_data_parallel(model):
    for run in (model, compiled(model, fullgraph=False)):
        # DDP broadcasts the order of its buckets in its second step.
        for _ in range(2):
            gradients(run, BATCHES[RANK])
        with ours():
            run(BATCHES[RANK]).sum().backward()
        assert_close(gradients(run, BATCHES[RANK]), gradients(WHOLE, BATCHES))


def check_transformers():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 64, "num_hidden_layers": 1}
    whole = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=4, **sizes)).eval()
    if RANK == 0:
        whole.save_pretrained(FOLDER)
    dist.barrier()
    model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER, tp_plan="auto")
    prompt, greedy = torch.tensor([[1, 5, 9]]), {"max_new_tokens": 8, "do_sample": False}
    with ours():
        assert torch.equal(model.generate(prompt, **greedy), whole.generate(prompt, **greedy))
    with torch.no_grad(), ours():
        assert_close(compiled(model)(prompt, use_cache=False).logits + 0, whole(prompt).logits)


check_collectives(dist.group.WORLD)
check_collectives(dist.new_group())
check_dtensor()
for hook in (None, default_hooks.allreduce_hook):
    replicas = nn.parallel.DistributedDataParallel(copy.deepcopy(WHOLE))
    if hook:
        replicas.register_comm_hook(None, hook)
    check_data_parallel(replicas)
shards = copy.deepcopy(WHOLE)
for module in (shards[0], shards):
    fully_shard(module, mesh=MESH)
check_data_parallel(shards)
check_transformers()
sys.stdout.write(f"rank {RANK} passed\n")
dist.destroy_process_group()
