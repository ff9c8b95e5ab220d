import copy
from pathlib import Path

import pytest
import torch
from support.processes import TORCHRUN, execute

from tt_ext.errors import UserError
from tt_ext.guard import AdamW, guarded


def step(optimizer, gradient):
    optimizer.param_groups[0]["params"][0].grad = torch.full((3,), gradient)
    optimizer.step()


def weight():
    return [torch.nn.Parameter(torch.ones(3))]


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adafactor"])
def test_bad_steps_are_left_out_and_the_plain_optimizer_loads_the_state(name):
    skipping = (
        AdamW(weight(), lr=0.1) if name == "AdamW" else guarded(weight(), f"torch.optim.{name}", lr=0.1)
    )
    plain, loaded = (getattr(torch.optim, name)(weight(), lr=0.1) for _ in range(2))
    for gradient in [1.0, 2.0] * 5:
        step(skipping, gradient)
        step(plain, gradient)
    for gradient in (torch.nan, torch.inf, 1e20, 500.0):
        step(skipping, gradient)
    loaded.load_state_dict(copy.deepcopy(skipping.state_dict()))
    assert torch.equal(skipping.param_groups[0]["params"][0], plain.param_groups[0]["params"][0])
    torch.testing.assert_close(loaded.state_dict()["state"], plain.state_dict()["state"], rtol=0, atol=0)
    assert skipping.state_dict()["param_groups"] == plain.state_dict()["param_groups"]


def test_it_stops_a_run_that_only_skips():
    optimizer = AdamW(weight(), max_skipped_steps=1)
    step(optimizer, torch.nan)
    with pytest.raises(UserError, match="max_skipped_steps=1"):
        step(optimizer, torch.nan)


def test_under_fsdp2_all_ranks_skip_what_one_saw():
    assert (
        execute([*TORCHRUN, "--nproc_per_node=2", Path(__file__).with_name("sharded.py")]).count("skipped 1;")
        == 2
    )
