"""Every way to run a Llama gives the rows of one eager process."""

import pytest
import torch

from llama_runs import SETTINGS, expected
from reference import assert_logged
from support import ROBUST_STATS, logged


# An embedding has no floating input. Any other missing row fails the comparison.
@pytest.mark.filterwarnings(
    'ignore:step 0 was due, but these never fired. activation of "model.model.embed_tokens"'
)
@pytest.mark.parametrize("name", SETTINGS)
def test_same_rows_as_eager(name, jobs):
    ranks, job, reference = SETTINGS[name]
    if ranks == 1:
        torch.compiler.reset()
        job(log_dir := "runs")
    else:
        log_dir, _ = jobs.result(ranks, name)
    # The reference's clones reorder sums, which in bfloat16 shows in the third digit.
    tolerance = 2e-2 if torch.bfloat16 in reference else 1e-4
    assert_logged(logged(log_dir), expected(*reference), ROBUST_STATS, tolerance)
