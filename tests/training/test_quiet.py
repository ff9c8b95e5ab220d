"""A healthy run prints no warning, of ours or of a library's. It needs the installed `tune` command."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support.families import write_tiny
from support.processes import execute
from support.runs import CONFIG, Toys

pytestmark = pytest.mark.slow


@pytest.mark.soak
def test_stderr_holds_only_progress_bars(toys, tmp_path, monkeypatch):
    """One launch covers torchrun, bf16, both kinds of modules, and recurrent layers."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    teacher = write_tiny(tmp_path / "teacher", "lfm2", hidden_size=64)
    tune = [Path(sysconfig.get_path("scripts")) / "tune", "run", "--nproc_per_node=2"]
    settings = Toys(toys.student, teacher).settings(tmp_path / "out", "dtype=bf16", "max_steps=1")
    command = [*tune, "tt_ext/kd_distributed", "--config", CONFIG, *settings]
    ended = subprocess.run(command, capture_output=True, text=True, check=False, timeout=600)
    assert ended.returncode == 0, ended.stderr
    assert [
        line for line in ended.stderr.splitlines() if line.strip() and not re.search(r"\d%\|", line)
    ] == []


def test_other_messages_of_those_libraries_still_show():
    script = "import logging, tt_ext; logging.getLogger('torchao').warning('Failed to load a kernel')"
    assert "Failed to load a kernel" in execute([sys.executable, "-c", script])
