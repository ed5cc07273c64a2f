"""Environment variables, and the library's log."""

import logging
import re

import coc_ops
import numpy as np
import pytest
from coc_ops.mock import MockDomains
from test_context import ones


@pytest.fixture
def options(monkeypatch):
    """Gives what the library would be told."""
    names = "device", "reduction", "timeout", "threads", "checked", "exit_on_lost_work", "unfused"
    monkeypatch.setattr(coc_ops._native, "JoinOptions", lambda *values: dict(zip(names, values)))
    return coc_ops._members.options


@pytest.mark.parametrize(
    ("option", "default"), [("checked", False), ("exit_on_lost_work", True), ("unfused", False)]
)
def test_a_flag_is_honoured(options, monkeypatch, option, default):
    meanings = {True: ["1", "true", "True", " ON ", "yes\r"], False: ["0", "false", "FALSE ", "off", "No"]}
    for meaning, values in [*meanings.items(), (default, ["", " "])]:
        for value in values:
            monkeypatch.setenv(f"COC_{option.upper()}", value)
            assert options()[option] is meaning, value


def test_the_timeout_is_the_arguments_else_the_variables_else_ten_minutes(options, monkeypatch):
    for value, seconds in [("", 600), (" ", 600), (" 2.5\r", 2.5), ("1e3", 1000)]:
        monkeypatch.setenv("COC_TIMEOUT", value)
        assert (options()["timeout"], options(timeout=7)["timeout"]) == (seconds, 7)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("COC_CHECKED", ["2", '"0"', "'false'", "maybe"]),
        ("COC_UNFUSED", ["plain"]),
        ("COC_EXIT_ON_LOST_WORK", ["never"]),
        ("COC_TIMEOUT", ["0", "-1", "nan", "inf", "1e9", "60s", "1,5", '"60"']),
        ("COC_SQUARE_WEIGHTS", ["1", "nk", '"kn"']),
    ],
)
def test_any_other_value_is_refused_by_name(monkeypatch, name, values):
    for value in values:
        monkeypatch.setenv(name, value)
        with pytest.raises(ValueError, match=f"{name} must be .* not {re.escape(repr(value))}"):
            coc_ops.lcal.pure_matmul(ones(1, 2), ones(2, 2), None, ones(1, 2), 0, 1, name)


def test_mindspeeds_interface_needs_the_layout_of_a_square_weight(monkeypatch):
    x, w = np.array([[1, 0]], "f4"), np.array([[1, 2], [3, 4]], "f4")

    def product(weight):
        output = ones(1, 2)
        coc_ops.lcal.pure_matmul(
            input1=x, input2=weight, biasOpt=None, output=output, rank=1, rankSize=8, commDomain="no peers"
        )
        return output.tolist()

    for weight in (w, np.hstack([w, w])[:, :2]):
        with pytest.raises(ValueError, match="square.*COC_SQUARE_WEIGHTS=linear"):
            product(weight)
    assert product(w.T) == [[1, 3]]
    for stated, expected in [("kn", [[1, 2]]), (" Linear", [[1, 3]])]:
        monkeypatch.setenv("COC_SQUARE_WEIGHTS", stated)
        assert (product(w), product(w.T)) == (expected, [[1, 3]])


def test_a_warning_reaches_logging(monkeypatch, tmp_path, caplog):
    (tmp_path / "tuning-v1.json").write_text("{oops")
    monkeypatch.setenv("COC_CACHE_DIR", str(tmp_path))
    coc_ops.Context.from_env().all_reduce(ones(4))
    [(name, level, message)] = caplog.record_tuples
    assert (name, level) == ("coc_ops", logging.WARNING)
    assert "ignoring the tuning cache" in message


def test_the_debug_level_shows_plans(caplog):
    with caplog.at_level(logging.DEBUG, "coc_ops"):
        coc_ops.Context.from_env().all_reduce(ones(4))
    assert "rank 0 plans all_reduce" in caplog.text


def test_a_cache_that_cannot_be_written_is_an_error_on_all_ranks(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("COC_CACHE_DIR", str(tmp_path / "file" / "cache"))

    def rank_main(ctx):
        with pytest.raises(OSError, match="not saved to the cache .*file/cache"):
            ctx.tune("matmul_all_reduce", ones(4, 3), 2, weight_layout="kn")
        assert (ctx.matmul_all_reduce(ones(2, 4), ones(4, 3), ones(2, 3)) == 8).all()

    MockDomains(2).run(rank_main)
