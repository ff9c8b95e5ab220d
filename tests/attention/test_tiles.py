import itertools
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from support.processes import execute

from tt_ext.attention import kernel_options
from tt_ext.attention.tiles import DTYPES, HEAD_DIMS, LISTED, entry_key, load_table
from tt_ext.errors import UserError

LIMIT = 101_376
TABLE = load_table()


@pytest.fixture(scope="module")
def compiled():
    return json.loads(execute([sys.executable, Path(__file__).with_name("offline.py")]).splitlines()[-1])


def test_the_tiles_of_torch_overflow_at_head_dim_256_and_ours_fit(compiled):
    assert min(compiled["torch"].values()) > LIMIT >= max(compiled["ours"].values()) > 0


def test_the_reported_failure_at_head_dim_128_ends_on_tiles_that_fit(compiled):
    required = re.search(
        r"kernel_options failed \(backward: out of resource.*Required: (\d+)", compiled["choice"]
    )
    assert int(required[1]) > LIMIT
    assert compiled["kind"] == "flex"


@pytest.mark.skipif(
    not torch.__version__.startswith(TABLE["versions"]["torch"]), reason="made with another torch"
)
def test_a_sample_of_the_table_comes_out_the_same():
    keys = ["7.5 64 fp16", "9.0 128 bf16", "12.0 256 bf16"]
    said = execute([sys.executable, "-m", "tools.tile_table", "check", *keys])
    assert said.count("as in the table") == len(keys)


@pytest.mark.parametrize("capability", LISTED, ids=str)
def test_the_choice_of_torch_stays_exactly_where_it_fits(capability):
    for head_dim, name in itertools.product(HEAD_DIMS, DTYPES):
        if (capability, name) != ((7, 5), "bf16"):
            options = kernel_options(capability=capability, head_dim=head_dim, dtype=DTYPES[name])
            for direction, found in TABLE["entries"][entry_key(capability, head_dim, name)].items():
                is_changed = any(key.startswith(direction) for key in options)
                assert is_changed or found["torch"]["bytes"] <= LISTED[capability]
                assert is_changed == ("ours" in found)
                assert (found.get("ours") or {"bytes": 0})["bytes"] <= LISTED[capability]


def test_an_unlisted_device_is_placed_by_its_limit():
    assert kernel_options((8, 7), 256, torch.bfloat16, LIMIT) == kernel_options((8, 6), 256, torch.bfloat16)
    assert kernel_options((8, 7), 256, torch.float16, 40_000)["fwd_BLOCK_M"] == 16


def test_an_unlisted_head_dim_takes_the_next():
    assert kernel_options((8, 6), 200, torch.bfloat16) == kernel_options((8, 6), 256, torch.bfloat16)


def test_bf16_on_a_t4_names_fp16():
    with pytest.raises(UserError, match="fp16"):
        kernel_options((7, 5), 64, torch.bfloat16)
