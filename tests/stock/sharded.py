"""The swaps under FSDP2, as a stock distributed recipe uses them. test_optimizers.py launches it."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torchtune.models.llama2 import llama2
from torchtune.modules.attention_utils import create_block_causal_mask

from tt_ext.attention import device_aware
from tt_ext.guard import AdamW
from tt_ext.losses import CEWithChunkedOutputLoss, DistillLoss

SIZES = {
    "vocab_size": 30,
    "num_layers": 2,
    "num_heads": 2,
    "num_kv_heads": 1,
    "embed_dim": 16,
    "max_seq_len": 16,
}

dist.init_process_group("gloo")
torch.manual_seed(0)
sharded, whole = device_aware("torchtune.models.llama2.llama2", **SIZES), llama2(**SIZES)
whole.load_state_dict(copy.deepcopy(sharded.state_dict()))
for unit in [*sharded.layers, sharded]:
    fully_shard(unit)
tokens, teacher = torch.randint(30, (2, 16)), torch.randn(2, 16, 30)
mask = create_block_causal_mask([torch.tensor([5, 11]), torch.tensor([9, 7])])
skipping, plain = AdamW(sharded.parameters(), eps=1e-3), torch.optim.AdamW(whole.parameters(), eps=1e-3)


def backward(model, rows):
    model.zero_grad()
    model.set_num_output_chunks(8)
    logits, teacher_logits = model(tokens[rows], mask=mask[rows]), list(teacher[rows].chunk(8, dim=1))
    (
        CEWithChunkedOutputLoss()(logits, tokens[rows])
        + DistillLoss("jsd")(logits, teacher_logits, tokens[rows])
    ).backward()


for is_bad in (False, True, False):
    backward(sharded, [dist.get_rank()])
    if not is_bad:
        backward(whole, [0, 1])
        plain.step()
    elif dist.get_rank() == 1:
        sharded.output.weight.grad.to_local()[0, 0] = torch.inf
    skipping.step()
torch.testing.assert_close(
    [p.full_tensor() for p in sharded.parameters()], list(whole.parameters()), rtol=0, atol=1e-6
)
print(f"skipped {skipping.skipped_steps};", flush=True)
dist.barrier()
dist.destroy_process_group()
