import random

import pytest
import torch
from support import other_tokenizers

from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.samples import document
from tt_ext.losses import on_triton, reference
from tt_ext.losses.fused import FusedObjective
from tt_ext.losses.objective import AlignedStates, HiddenStates, LossWeights
from tt_ext.teacher.alignment.terms import batch_alignment, document_terms
from tt_ext.teacher.alignment.vocabularies import VocabularyPair

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
VOCAB_SIZE = 400


@pytest.mark.parametrize("name", ["forward_kl", "reverse_kl", "jsd", "tvd"])
def test_the_kernel_gives_the_cpus_float64_result_with_no_host_sync(tmp_path, name):
    other_tokenizers.byte_level(330, seed=0).save_pretrained(tmp_path / "student")
    other_tokenizers.sentencepiece(380, seed=1).save_pretrained(tmp_path / "teacher")
    tokenizers = [HFTokenizer(str(tmp_path / role), None) for role in ("student", "teacher")]
    pair, text = (
        VocabularyPair.of(*tokenizers, (VOCAB_SIZE, VOCAB_SIZE)),
        other_tokenizers.random_text(random.Random(0)),
    )
    ids = [[0, *tokenizer.encode(text, add_bos=False)] for tokenizer in tokenizers]
    doc, view = (document(tokens, [True] * len(tokens)) for tokens in ids)
    terms = [document_terms(pair, doc._replace(teacher_view=view))]
    logits = [3 * torch.randn(len(tokens) - 1, VOCAB_SIZE) for tokens in ids]

    def result(chunk_loss, device, dtype):
        student, teacher = (x.to(device, dtype, copy=True) for x in logits)
        tables, targets = pair.tables.to(device), torch.tensor(ids[0][1:], device=device)
        objective = FusedObjective(reference.Divergence(name, 2.0), 16, chunk_loss)
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        try:
            aligned = AlignedStates(
                HiddenStates(teacher, torch.clone), targets, batch_alignment(tables, terms).to(device)
            )
            output = objective(
                HiddenStates(student.requires_grad_(), torch.clone), aligned, targets, LossWeights(0.5, 0.5)
            )
            output.loss.backward()
        finally:
            if device.type == "cuda":
                torch.cuda.set_sync_debug_mode("default")
        return output.loss.detach().cpu(), student.grad.cpu().double()

    torch.testing.assert_close(
        result(on_triton.loss_and_gradient, DEVICE, torch.float32),
        result(reference.loss_and_gradient, torch.device("cpu"), torch.float64),
        rtol=1e-4,
        atol=1e-5,
    )
