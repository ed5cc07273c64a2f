"""What the jobs that test the "coc" backend share."""

import contextlib

import torch
import torch.distributed as dist


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def counts(groups):
    """How many collectives these groups have had, and how many calls gloo has run for them."""
    gloos = [group._get_backend(torch.device("cpu")) for group in groups]
    return [sum(it._get_sequence_number_for_group() for it in some) for some in (groups, gloos)]


@contextlib.contextmanager
def ours(*groups):
    """There must be collectives on these groups, by default the world, and gloo must run none of them."""
    groups = groups or [dist.group.WORLD]
    collectives, in_gloo = counts(groups)
    yield
    assert counts(groups)[0] > collectives, "the backend had no call"
    assert counts(groups)[1] == in_gloo, "gloo ran a call"


@contextlib.contextmanager
def gloos():
    before = counts([dist.group.WORLD])[1]
    yield
    assert counts([dist.group.WORLD])[1] > before, "gloo ran no call"
