import pytest
import ranks


def test_four_ranks_agree_with_torch_distributed():
    assert ranks.torchrun("torchrun_job.py", 4).count("passed") == 3


@pytest.mark.parametrize(
    ("size", "checks"),
    [
        (1, "opcheck eager aliasing"),
        (2, "opcheck eager compiled aliasing order tracers autocast subclasses refusals prepared panels"),
        (3, "eager"),
        (4, "grid mesh"),
    ],
)
def test_the_operators(size, checks):
    assert ranks.torchrun("operators_job.py", size, *checks.split()).count("passed") == size
