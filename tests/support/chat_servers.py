"""A stand-in for an OpenAI-compatible chat server, whose replies come from a function."""

import re

import numpy as np

from support.servers import StandIn
from tt_ext.answers.answering import Answer
from tt_ext.answers.questions import Question
from tt_ext.data.samples import Chat


class ChatStandIn(StandIn):
    """`reply(body)` gives a text or a whole choice, or raises a `Refusal`. Use it in a `with` statement."""

    def __init__(self, reply, models=({"id": "stand-in"},), **options):
        super().__init__("unused", **options)
        self.reply, self.models = reply, list(models)

    def load(self, _folder, _dtype):
        pass

    def __enter__(self):
        return self.start()

    def __exit__(self, *_error):
        self.stop()

    @property
    def bodies(self):
        return [body for _, body in self.requests if body]

    def on_v1_models(self, _body):
        return {"data": [model | {"created": len(self.requests)} for model in self.models]}

    def on_v1_chat_completions(self, body):
        choice = self.reply(body)
        if isinstance(choice, str):
            choice = {"message": {"content": choice}} if "messages" in body else {"text": choice}
        return {"choices": [{"finish_reason": "stop"} | choice], "usage": {"completion_tokens": 7}}

    on_v1_completions = on_v1_chat_completions


def question(text, before=(), tools=None, template_kwargs=None, **known):
    messages, tokens = [*before, {"role": "user", "content": text}], np.zeros(1, np.int32)
    chat = None if known.get("is_text") else Chat(messages, [False] * len(messages), tools, template_kwargs)
    return Question("rows.jsonl, row 1", "teacher", tokens, tokens, text, chat=chat, **known)


def answers(*texts):
    return [Answer(text, text, 1, True) for text in texts]


def read_prompt(body):
    """The code of a judge's prompt, and its sections."""
    prompt = body["messages"][0]["content"]
    code = re.search(r"the code (\w+)", prompt)[1]
    return code, dict(re.findall(rf"=== ([A-Z, ]+) {code} ===\n(.*?)\n=== END {code} ===", prompt, re.DOTALL))


def by_reference(body):
    code, sections = read_prompt(body)
    right = [name for name in "AB" if sections[f"ANSWER {name}"] == sections["REFERENCE"]]
    return f"I compared them.\nVerdict {code}: {right[0] if right else 'tie'}"
