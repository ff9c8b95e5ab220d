import pytest
from support.runs import chat
from support.servers import Vllm

from tt_ext.errors import UserError


def test_reverse_kl_from_a_top_k_teacher_is_refused_unless_the_run_has_begun(run, serve, capsys):
    data, reverse = run.data([chat("Name a colour", "Red, for one.")]), "kd_loss.divergence=reverse_kl"
    with pytest.raises(UserError, match="teacher_cache_top_k=null"):
        run.cache(data, reverse, "teacher_cache_top_k=8", into="refused")
    cache = run.cache(data, "teacher_cache_top_k=8")
    with pytest.raises(UserError, match=r"only its top 8 tokens.*kd_loss\.divergence=forward_kl"):
        run(data, cache, reverse)
    run(data, cache, into="begun")
    run(data, cache, reverse, "resume_from_checkpoint=True", "max_steps=3", into="begun")
    assert "only its top 8 tokens" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"only its top 20 tokens.*on_policy\.divergence=forward_kl"):
        run(
            data,
            "on_policy={fraction: 1, divergence: reverse_kl}",
            f"teacher_url={serve(Vllm, task='generate').url}",
        )
