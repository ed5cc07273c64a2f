import coc_ops
import pytest


@pytest.fixture
def ctx():
    with coc_ops.Context.from_env() as context:
        yield context
