import runpy
from unittest import mock

import torch
from torchtune.modules import attention_utils


def _attend_on_a_small_gpu(overflows):
    """Return the options of the last kernel that ran, or the error that came out."""
    launches = []

    def launch(direction, options):
        if overflows(direction, options):
            raise RuntimeError("out of resource: shared memory")
        launches.append(options)

    def compiled(q, k, v, block_mask, kernel_options=None):
        launch("fwd", kernel_options or {})
        out = q + k + v
        out.register_hook(lambda _: launch("bwd", kernel_options or {}))
        return out

    with (
        mock.patch("torchtune.utils._import_guard._SUPPORTS_FLEX_ATTENTION", True),
        mock.patch("torch.cuda.get_device_capability", return_value=(8, 6)),
        mock.patch("torch.compile", return_value=compiled),
    ):
        module = runpy.run_path(attention_utils.__file__)
        q = torch.zeros(1, 1, 4, 256, requires_grad=True)
        try:
            module["compile_friendly_flex_attention"](q, q, q, None).sum().backward()
        except RuntimeError as error:
            return {"error": error}
    return launches[-1]


def test_tiles_are_chosen_for_the_device():
    options = _attend_on_a_small_gpu(lambda direction, options: not options)
    assert options.get("fwd_BLOCK_M", 0) > 16


def test_overflow_in_backward_falls_back_to_smaller_tiles():
    options = _attend_on_a_small_gpu(
        lambda direction, options: (
            direction == "bwd" and options.get("bwd_BLOCK_N1") != 16
        )
    )
    assert options.get("bwd_BLOCK_N1") == 16
