"""`generate` with a server that changes its model."""

from unittest import mock

import pytest
from support.runs import CONFIG, demo_chats, read_lines
from support.servers import Vllm

from tt_ext.answers.generate import generate
from tt_ext.answers.responses import ResponseParser
from tt_ext.config.loading import load_config
from tt_ext.errors import UserError


def test_no_answer_comes_from_another_model(run, toys, serve, others):
    def answers(name, *overrides):
        output = f"generate.output={run.root / name}"
        settings = "generate={temperature: 0, max_new_tokens: 5, keep_unfinished: True, batch_size: 1}"
        generate(
            load_config(
                CONFIG, toys.settings("unused", run.data(demo_chats(6)), settings, output, *overrides)
            )
        )
        return read_lines(run.root / name)

    server, parse = serve(Vllm, task="generate"), ResponseParser.parse
    served = f"teacher_url={server.url}", "teacher_server.retry_minutes=0"

    def parse_and_change(*arguments):
        server.load(others.lora)
        return parse(*arguments)

    with mock.patch.object(ResponseParser, "parse", parse_and_change), pytest.raises(UserError):
        answers("served.jsonl", *served)
    server.load(others.quantized)  # It passes for the teacher, but is not what began this output.
    with pytest.raises(UserError, match="server runs another model or quantization"):
        answers("served.jsonl", *served)
    server.load(toys.teacher)
    expected = answers("local.jsonl")
    assert answers("served.jsonl", *served) == expected != answers("other.jsonl", f"teacher={others.lora}")
