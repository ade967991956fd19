"""p-less and top-H, by the helper that extensions' authors have."""

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from transformers import TopHLogitsWarper

from extensions.loop_guard.script import extension as loop_guard
from extensions.p_less.script import extension as p_less
from extensions.top_h.script import extension as top_h
from modules.extensions.interface import Extension, Processor, Stage, run_stages


def rows():
    rng = np.random.default_rng(0)
    return [rng.normal(0, spread, size).astype(np.float32) for spread in (0.3, 2, 6) for size in (2, 40, 5000)]


@pytest.mark.parametrize("share", [0.05, 0.4, 0.9])
def test_top_h_is_that_of_transformers(share):
    for logits in rows():
        expected = TopHLogitsWarper(share)(None, torch.tensor(logits)[None])[0].numpy()
        assert np.array_equal(run_stages(top_h, logits, {"top_h": share}), expected)


def test_p_less():
    assert np.isfinite(run_stages(p_less, np.log([0.4, 0.35, 0.25]))).tolist() == [True, True, False]  # from 0.345
    assert np.isfinite(run_stages(p_less, np.zeros(7))).all()
    for logits in rows():
        probabilities = torch.tensor(logits).double().softmax(0).numpy()
        assert np.array_equal(np.isfinite(run_stages(p_less, logits)), probabilities >= (probabilities**2).sum())
        assert np.array_equal(run_stages(p_less, logits, {"p_less": False}), logits)


def test_the_helper_feeds_a_reply_and_refuses_a_misspelt_setting():
    assert run_stages(loop_guard, [0, 0, 0], reply=[1, 2] * 12).tolist() == [0, -np.inf, 0]
    with pytest.raises(ValidationError, match="top_hh"):
        run_stages(top_h, [0], {"top_hh": 1})


def test_keep_and_entropy():
    class Checks(Processor):
        def apply(self, candidates):
            assert candidates.entropy() == pytest.approx(np.log(4))
            assert not candidates.keep(np.zeros(4, bool)) and candidates.keep([True, False, True, False])
            assert candidates.entropy() == pytest.approx(np.log(2)) and candidates.ids.tolist() == [0, 2]
            with pytest.raises(ValueError, match="one bool for each"):
                candidates.keep([0, 2])

    stage = Stage(name="checks", build=lambda settings, context: Checks())
    assert run_stages(Extension(stages=[stage]), [1, 1, 1, 1]).tolist() == [1, -np.inf, 1, -np.inf]
