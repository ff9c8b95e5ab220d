import itertools
import json
import re
from pathlib import Path

import pytest
import torch
from support.processes import PYTHON, execute

from tt_ext.attention import kernel_options
from tt_ext.attention.tiles import DTYPES, HEAD_DIMS, entry_key, load_table
from tt_ext.errors import UserError

LIMIT = 101_376
# NVIDIA's maximum shared memory per thread block, by compute capability.
SHARED_MEMORY_KIB = {(7, 5): 64, (8, 0): 163, (8, 6): 99, (8, 9): 99, (9, 0): 227, (10, 0): 227, (12, 0): 99}
TABLE = load_table()


@pytest.fixture(scope="module")
def compiled():
    return json.loads(execute([*PYTHON, Path(__file__).with_name("offline.py")]).splitlines()[-1])


@pytest.mark.soak
def test_the_tiles_of_torch_overflow_at_head_dim_256_and_the_reduced_ones_fit(compiled):
    assert min(compiled["torch"].values()) > LIMIT >= max(compiled["reduced"].values()) > 0


@pytest.mark.slow
def test_the_reported_failure_at_head_dim_128_ends_on_tiles_that_fit(compiled):
    required = re.search(
        r"kernel_options failed \(backward: out of resource.*Required: (\d+)", compiled["choice"]
    )
    assert int(required[1]) > LIMIT
    assert compiled["kind"] == "flex"


@pytest.mark.slow
@pytest.mark.skipif(
    not torch.__version__.startswith(TABLE["versions"]["torch"]), reason="made with another torch"
)
@pytest.mark.parametrize(
    "keys",
    [["7.5 64 fp16"], pytest.param(["9.0 128 bf16", "12.0 256 bf16"], marks=pytest.mark.soak)],
    ids=str,
)
def test_a_sample_of_the_table_comes_out_the_same(keys):
    said = execute([*PYTHON, "-m", "tools.tile_table", "check", *keys])
    assert said.count("as in the table") == len(keys)


@pytest.mark.parametrize("capability", SHARED_MEMORY_KIB, ids=str)
def test_the_returned_tiles_were_compiled_and_fit(capability):
    """Looks up the returned tiles among all that were compiled, and holds their size against NVIDIA's limit."""
    limit = 1024 * SHARED_MEMORY_KIB[capability]
    dtypes = ["fp16", "fp32"] if capability < (8, 0) else DTYPES
    too_large = set()
    for head_dim, dtype in itertools.product(HEAD_DIMS, dtypes):
        options = kernel_options(capability, head_dim, DTYPES[dtype])
        for direction, kernels in TABLE["entries"][entry_key(capability, head_dim, dtype)].items():
            tiles = {name[4:]: value for name, value in options.items() if name.startswith(direction)}
            tiles = tiles or kernels["torch"]["tiles"]
            sizes = [kernel["bytes"] for kernel in kernels.values() if kernel and kernel["tiles"] == tiles]
            if not sizes or sizes[0] >= limit:
                too_large.add((head_dim, dtype))
    assert too_large == ({(192, "fp32"), (256, "fp32")} if capability == (7, 5) else set())


@pytest.mark.parametrize("capability", SHARED_MEMORY_KIB, ids=str)
def test_the_common_head_dims_keep_the_defaults_of_torch(capability):
    head_dims = (64,) if capability == (7, 5) else (64, 80, 96, 128)
    assert not any(kernel_options(capability, head_dim, torch.float16) for head_dim in head_dims)


def test_only_the_pass_that_overflows_gets_other_tiles():
    assert {name[:3] for name in kernel_options((12, 0), 256, torch.bfloat16)} == {"bwd"}
    assert {name[:3] for name in kernel_options((7, 5), 256, torch.float16)} == {"fwd"}
    assert kernel_options((9, 0), 256, torch.bfloat16) == {}


def test_an_unlisted_device_is_placed_by_its_limit():
    assert kernel_options((8, 7), 256, torch.bfloat16, LIMIT) == kernel_options((8, 6), 256, torch.bfloat16)
    assert kernel_options((8, 7), 256, torch.float16, 40_000)["fwd_BLOCK_M"] == 16


def test_an_unlisted_head_dim_takes_the_next():
    assert kernel_options((8, 6), 200, torch.bfloat16) == kernel_options((8, 6), 256, torch.bfloat16)


def test_bf16_on_a_t4_names_fp16():
    with pytest.raises(UserError, match="fp16"):
        kernel_options((7, 5), 64, torch.bfloat16)
