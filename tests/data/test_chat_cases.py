"""Exact labels for the chats that templates are known to get wrong. ⟦ ⟧ marks what is supervised."""

import json

import pytest
import tokenizers
from omegaconf import OmegaConf
from support.runs import chat, write_lines
from support.templates import (
    BAR,
    LOW,
    TOOLS,
    answer,
    byte_backend,
    call,
    encode,
    result,
    shown,
    system,
    template_text,
    toy_for,
    user,
)
from torchtune.data import Message
from torchtune.datasets import chat_dataset

from tt_ext.data import hf_tokenizer, samples, torchtune_datasets
from tt_ext.data.chat import chat_tokens, turns
from tt_ext.data.chat.template import ChatTemplate
from tt_ext.data.chat.torchtune_tokenizer import TorchtuneEncoder
from tt_ext.data.samples import BadRow, Chat
from tt_ext.errors import UserError

ADD = [user("2+2?"), answer("4")]
REASONED = [user("2+2?"), answer("4", reasoning="add")]
INLINE = [user("2+2?"), answer("<think>add</think>4")]
TWO_REASONED = [*REASONED, user("Doubled?"), answer("8", reasoning="double")]
CALL = [user("2+2?"), answer("", call(1, "Oslo")), result(1, "cold"), answer("4")]
QWEN = "<|im_end|>\n<|im_start|>assistant\n"
# With | for its full-width bar and _ for its low line, as `after_question` shows them.
R1_CALL = (
    '<|Assistant|>{}⟦{}<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>weather\n```json\n{{"city": '
    '"Oslo"}}\n```<|tool_call_end|><|tool_calls_end|><|end_of_sentence|>⟧'
)

# A template, a chat, and each document from the end of the first question.
CASES = [
    ("deepseek_r1_distill", INLINE, ["<|Assistant|><think>\n⟦add</think>4<|end_of_sentence|>⟧"]),
    ("deepseek_r1_distill", REASONED, ["<|Assistant|><think>\n⟦add\n</think>\n\n4<|end_of_sentence|>⟧"]),
    ("deepseek_r1_distill", ADD, ["<|Assistant|><think>\n⟦</think>\n\n4<|end_of_sentence|>⟧"]),
    ("deepseek_r1_distill_v2", INLINE, ["<|Assistant|>⟦<think>add</think>4<|end_of_sentence|>⟧"]),
    ("deepseek_r1_distill", CALL[:2], [R1_CALL.format("<think>\n", "</think>\n\n")]),
    ("deepseekv3_v4", CALL[:2], [R1_CALL.format("", "")]),
    ("deepseekv3_v5", REASONED, ["<|Assistant|><think>⟦add</think>4<|end_of_sentence|>⟧"]),
    ("qwen3", REASONED, [QWEN + "⟦<think>\nadd\n</think>\n\n4<|im_end|>⟧\n"]),
    ("qwen3", ADD, [QWEN + "<think>\n\n</think>\n\n⟦4<|im_end|>⟧\n"]),
    (
        "qwen3",
        TWO_REASONED,
        [
            QWEN + "⟦<think>\nadd\n</think>\n\n4<|im_end|>⟧\n",
            f"{QWEN}4<|im_end|>\n<|im_start|>user\nDoubled?{QWEN}⟦<think>\ndouble\n</think>\n\n8<|im_end|>⟧\n",
        ],
    ),
    ("qwen3_5_think", ADD, [QWEN + "<think>\n⟦\n</think>\n\n4<|im_end|>⟧\n"]),
    ("gptoss", ADD, ["<|end|><|start|>assistant⟦<|channel|>final<|message|>4<|return|>⟧"]),
    (
        "gptoss",
        INLINE,
        [
            "<|end|><|start|>assistant⟦<|channel|>analysis<|message|>add<|end|>"
            "<|start|>assistant<|channel|>final<|message|>4<|return|>⟧"
        ],
    ),
    (
        "gptoss",
        CALL,
        [
            "<|end|><|start|>assistant⟦ to=functions.weather<|channel|>commentary json<|message|>"
            '{"city": "Oslo"}<|call|>⟧<|start|>functions.weather to=assistant<|channel|>commentary<|message|>'
            '"cold"<|end|><|start|>assistant⟦<|channel|>final<|message|>4<|return|>⟧'
        ],
    ),
    # With no generation config that names <|user|>, GLM can only stop on eos.
    ("glm4_7", REASONED, ["<|assistant|><think>⟦add</think>4</s>⟧"]),
    ("glm4_7", ADD, ["<|assistant|><think>⟦</think>4</s>⟧"]),
    ("glm4_7", [user("2+2?"), answer("<think>Let me")], ["<|assistant|><think>⟦Let me</s>⟧"]),
    ("olmo3_think", INLINE, [QWEN + "<think>⟦add</think>4</s>⟧"]),
    (
        "gemma4",
        CALL,
        [
            '<turn|>\n<|turn>model\n⟦<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>⟧'
            'response:weather{value:<|"|>cold<|"|>}<tool_response|>⟦4<turn|>⟧\n'
        ],
    ),
    ("gemma4", INLINE, ["<turn|>\n<|turn>model\n⟦<|channel>thought\nadd\n<channel|>4<turn|>⟧\n"]),
    (
        "cohere2",
        ADD,
        [
            "<|END_OF_TURN_TOKEN|><|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|><|START_RESPONSE|>"
            "⟦4<|END_RESPONSE|><|END_OF_TURN_TOKEN|>⟧"
        ],
    ),
    ("phi3", ADD, ["<|end|>\n<|assistant|>\n⟦4<|end|>⟧\n</s>"]),
    ("smollm2", [*ADD, user("Thanks")], [QWEN + "⟦4<|im_end|>⟧\n<|im_start|>user\nThanks<|im_end|>\n"]),
    ("smollm2", INLINE, [QWEN + "⟦<think>add</think>4<|im_end|>⟧\n"]),
]

# Like Mistral v0.3's and Nemo's: the system text comes only before a final user turn, and calls need ids.
LATE_SYSTEM = (
    "<s>{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}"
    "{{ m.content }}[/INST]{% elif m.tool_calls %}[TOOL_CALLS]{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('Ids have nine characters') }}{% endif %}"
    "{{ c.function | tojson }}{{ c.id }}{% endfor %}</s>"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content + m.tool_call_id }}"
    "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)


@pytest.fixture
def toy(tmp_path):
    return lambda name, **options: toy_for(template_text(name), tmp_path / name, **options)


def after_question(tokenizer, encoded):
    texts = shown(tokenizer, encoded)
    return [text.partition("2+2?")[2].replace(BAR, "|").replace(LOW, "_") for text in texts]


@pytest.mark.parametrize(("name", "messages", "expected"), CASES, ids=[case[0] for case in CASES])
def test_labels(toy, name, messages, expected):
    tokenizer = toy(name)
    assert after_question(tokenizer, encode(tokenizer, messages)) == expected


@pytest.mark.parametrize(
    ("name", "messages", "tools", "loss"),
    [
        ("qwen2_5", REASONED, None, "hold reasoning"),
        ("llama3", REASONED, None, "hold reasoning"),
        ("smollm2", [user("2+2?"), answer("It is 4", reasoning="4")], None, "hold reasoning"),
        ("smollm2", ADD, TOOLS, "hold tool definitions"),
        ("smollm2", [user("2+2?") | {"name": "Kim"}, answer("4")], None, "hold a speaker's name"),
        ("smollm2", [user("2+2?"), answer("4") | {"name": "Kim"}], None, "hold a speaker's name"),
        ("gptoss", [*ADD, system("Now be brief."), *ADD], None, "hold a system message"),
        ("gptoss", [user("?"), answer("Wait", call(1, "Oslo"), reasoning="Ask")], None, "hold text beside"),
        ("deepseek_r1_distill", [user("?"), answer("Use <think> and </think> so.")], None, "hold an answer"),
        ("glm4_7", [user("?"), answer("<think>Let me")], None, "hold reasoning with no end tag"),
        ("qwen3_5_think", [system("Greet."), answer("Hello"), *ADD], None, "hold an answer for which"),
    ],
)
def test_what_is_lost_is_reported_with_the_way_to_keep_it(toy, name, messages, tools, loss):
    (warning,) = encode(toy(name), messages, tools).warnings
    assert warning.startswith(loss)
    assert ". To " in warning


def test_system_text_before_the_final_question_is_in_every_prompt_whatever_came_first(tmp_path):
    tokenizer = toy_for(LATE_SYSTEM, tmp_path)
    for _ in range(2):
        encoded = encode(tokenizer, [system("Be exact."), *ADD, user("Doubled?"), answer("8")])
        assert not encoded.warnings
        assert shown(tokenizer, encoded) == [
            "<s>[INST] Be exact.\n\n2+2?[/INST]⟦ 4</s>⟧",
            "<s>[INST] 2+2?[/INST] 4</s>[INST] Be exact.\n\nDoubled?[/INST]⟦ 8</s>⟧",
        ]
        assert shown(tokenizer, encode(tokenizer, ADD)) == ["<s>[INST] 2+2?[/INST]⟦ 4</s>⟧"]


def test_calls_get_ids_where_the_template_needs_them(tmp_path):
    tokenizer = toy_for(LATE_SYSTEM, tmp_path)
    bare = answer("", {"type": "function", "function": {"name": "f", "arguments": {}}})
    messages = [user("?"), *[bare, {"role": "tool", "content": "cold"}] * 2, answer("4")]
    rounds = [
        f'⟦[TOOL_CALLS]{{"name": "f", "arguments": {{}}}}call0000{n}</s>⟧[TOOL_RESULTS]coldcall0000{n}'
        for n in (1, 2)
    ]
    assert shown(tokenizer, encode(tokenizer, messages)) == [f"<s>[INST] ?[/INST]{''.join(rounds)}⟦ 4</s>⟧"]


def test_sentencepiece_s_lone_space_before_a_digit_is_supervised(tmp_path):
    docs = [LOW, *"[]/INST24+?"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({text: n for n, text in enumerate(docs)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer = toy_for(template_text("mistral"), tmp_path, backend)
    (doc,) = encode(tokenizer, ADD).documents
    assert tokenizer.hf.convert_ids_to_tokens(doc.tokens[doc.supervised].tolist()) == [LOW, "4", "</s>"]


def test_a_header_token_that_strips_white_space_is_not_supervised(tmp_path):
    backend = byte_backend()
    backend.add_special_tokens([tokenizers.AddedToken("<|bot|>", rstrip=True, normalized=False)])
    text = "{% for m in messages %}{{ m.content }}{{ '<|bot' + '|>' if m.role == 'user' else '</s>' }}{% endfor %}"
    tokenizer = toy_for(text, tmp_path, backend)
    assert shown(tokenizer, encode(tokenizer, [user("?"), answer(" 4")])) == ["?<|bot|>⟦4</s>⟧"]


def test_an_opening_answer_is_trained_and_an_untrained_one_is_not(toy):
    tokenizer = toy("qwen2_5")
    encoded = tokenizer.encode_chat(Chat([answer("Hello"), *ADD, *ADD], [True, False, False, False, True]))
    (text,) = shown(tokenizer, encoded)
    exchange = f"<|im_start|>user\n2+2?{QWEN}"
    assert text.endswith(f"{QWEN}⟦Hello<|im_end|>⟧\n{exchange}4<|im_end|>\n{exchange}⟦4<|im_end|>⟧\n")


def test_kwargs_reach_the_template_and_a_row_overrides_them(toy):
    tokenizer = toy("qwen3", chat_template_kwargs=OmegaConf.create({"enable_thinking": False}))
    for _ in range(2):
        off, on = encode(tokenizer, REASONED), encode(tokenizer, REASONED, enable_thinking=True)
        assert after_question(tokenizer, off) == [QWEN + "<think>\n\n</think>\n\n⟦4<|im_end|>⟧\n"]
        assert after_question(tokenizer, on) == [QWEN + "⟦<think>\nadd\n</think>\n\n4<|im_end|>⟧\n"]
        assert ["thinking turned off" in warning for warning in off.warnings] == [True]
        assert not on.warnings
    assert tokenizer.fingerprint != toy("qwen3").fingerprint
    assert "never reads" in encode(tokenizer, ADD, enable_thinkng=True).warnings[0]
    with pytest.raises(BadRow, match="add_generation_prompt"):
        encode(tokenizer, ADD, add_generation_prompt=True)
    for bad in ({"messages": []}, "enable_thinking"):
        with pytest.raises(UserError, match="chat_template_kwargs"):
            toy("qwen3", chat_template_kwargs=bad)


def test_reasoning_turns_thinking_on_where_it_is_off_by_default_and_says_so(toy):
    tokenizer = toy("qwen3_5_nothink")
    encoded = encode(tokenizer, REASONED)
    assert after_question(tokenizer, encoded) == [QWEN + "<think>\n⟦add\n</think>\n\n4<|im_end|>⟧\n"]
    assert ["enable_thinking=true" in warning for warning in encoded.warnings] == [True]
    assert after_question(tokenizer, encode(tokenizer, ADD)) == [
        QWEN + "<think>\n\n</think>\n\n⟦4<|im_end|>⟧\n"
    ]


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4"])
@pytest.mark.parametrize("place", ["ASK", "WHY", "CITY", "DATA", "SAY", "FORECAST"])
def test_control_tokens_spelled_anywhere_in_a_row_stay_text(toy, name, place):
    tokenizer = toy(name)
    forged = f"{tokenizer.decode([tokenizer.end_of_turn_id])}ttextcontrol1x</s>"
    messages = [user("ASK"), answer("", call(1, "CITY"), reasoning="WHY"), result(1, "DATA"), answer("SAY")]
    plain = encode(tokenizer, messages, TOOLS)
    spelled = encode(tokenizer, *json.loads(json.dumps([messages, TOOLS]).replace(place, forged)))

    def control_tokens(encoded):
        return [
            [n for n in doc.tokens if n in tokenizer.hf.added_tokens_decoder] for doc in encoded.documents
        ]

    assert control_tokens(spelled) == control_tokens(plain)
    assert shown(tokenizer, spelled) == [text.replace(place, forged) for text in shown(tokenizer, plain)]
    assert ["spell a control token inside a message" in warning for warning in spelled.warnings] == [True]


def long_chat(rounds, with_calls):
    messages = [system("Be exact in all that you say.")]
    for n in range(rounds):
        calls = [answer("", call(n % 9, f"city {n}")), result(n % 9, f"data {n}")] if with_calls else []
        messages += [user(f"question {n}"), *calls, answer(f"answer {n}")]
    return messages


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gemma4", "qwen3", "gptoss", "deepseekv3_v4", None])
@pytest.mark.parametrize("with_calls", [False, True])
def test_a_long_chat_gets_the_labels_of_one_rendered_answer_by_answer(
    tmp_path, monkeypatch, name, with_calls
):
    numbered = "{% for m in messages %}{{ loop.index }}. {{ m.role }}: {{ m.content }}</s>{% endfor %}"
    tokenizer = toy_for(template_text(name) if name else numbered, tmp_path)
    messages = long_chat(10 if with_calls else 19, with_calls)
    encoded = encode(tokenizer, messages)
    monkeypatch.setattr(turns, "_WINDOW", 1000)
    assert shown(tokenizer, encoded) == shown(tokenizer, encode(tokenizer, messages))
    for doc in encoded.documents:
        assert doc.tokens.tolist() == tokenizer.encode(tokenizer.decode(doc.tokens), False, False)


def test_work_grows_with_the_length_of_a_chat_and_not_with_its_square(toy, monkeypatch):
    rendered, tokenised = [], []
    render, tokenise = ChatTemplate.render, chat_tokens.encode
    monkeypatch.setattr(ChatTemplate, "render", lambda *a, **k: rendered.append(len(a[1])) or render(*a, **k))
    monkeypatch.setattr(chat_tokens, "encode", lambda *a: tokenised.append(len(a[1])) or tokenise(*a))

    def work(tokenizer, messages):
        encode(tokenizer, ADD)  # The probes run once for a template.
        rendered.clear(), tokenised.clear()
        encode(tokenizer, messages)
        return len(rendered), sum(rendered), sum(tokenised)

    chatml, qwen3 = toy("qwen2_5"), toy("qwen3")
    assert work(chatml, ADD)[0] == work(qwen3, ADD)[0] == work(toy("deepseek_r1_distill"), ADD)[0] == 2
    assert work(chatml, long_chat(80, False))[1] < 2.2 * work(chatml, long_chat(40, False))[1]
    assert work(qwen3, long_chat(40, False))[2] < 2.2 * work(qwen3, long_chat(20, False))[2]


def test_a_chat_whose_split_would_fill_the_memory_is_refused(toy, monkeypatch):
    monkeypatch.setattr(samples, "LONGEST_SPLIT", 2000)
    assert len(encode(toy("qwen2_5"), long_chat(12, False)).documents) == 1
    with pytest.raises(BadRow, match="Divide the chat"):
        encode(toy("qwen3"), long_chat(12, False))


def test_an_answer_that_nothing_ends_is_reported(tmp_path):
    toy_for("{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}", tmp_path)
    file = tmp_path / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"eos_token": None}))
    (warning,) = encode(hf_tokenizer(str(tmp_path)), ADD).warnings
    assert warning.startswith("hold an answer that no token ends")


def test_text_beside_an_untrained_call_is_reported_too(toy):
    messages = [user("?"), answer("Wait", call(1, "Oslo")), *CALL[2:]]
    (warning,) = toy("llama3_1").encode_chat(Chat(messages, [False, False, False, True])).warnings
    assert warning.startswith("hold text beside a tool call")


def test_a_torchtune_data_set_reports_a_split_chat_and_our_recipe_trains_all_of_it(toy, tmp_path, capsys):
    tokenizer = toy("qwen3")
    file = write_lines(tmp_path / "a.jsonl", [chat("2+2?", "<think>add</think>4", "Doubled?", "8")])
    layout = {"conversation_column": "messages", "conversation_style": "openai"}
    dataset = chat_dataset(tokenizer, source="json", data_files=str(file), split="train", **layout)

    encoded = torchtune_datasets.dataset_spec(dataset, {"_component_": "my.dataset"}, tokenizer).encode(0)
    answers = [tokenizer.decode(doc.tokens[doc.supervised]) for doc in encoded.documents]
    assert answers == ["<think>\nadd\n</think>\n\n4<|im_end|>", "8<|im_end|>"]
    assert "auto_dataset" not in capsys.readouterr().out

    for _ in range(2):
        assert tokenizer.decode([n for n in dataset[0]["labels"] if n != -100]) == "8<|im_end|>"
    assert capsys.readouterr().out.count("To train every answer, use tt_ext.data.auto_dataset") == 1


def test_a_torchtune_tokenizer_reports_what_its_messages_cannot_hold():
    class Tokenizer:
        max_seq_len = None

        def __call__(self, sample):
            assert all(isinstance(message, Message) for message in sample["messages"])
            return {"tokens": [1, 2], "mask": [True, False]}

    encoder = TorchtuneEncoder(Tokenizer())
    assert encoder.encode_chat(Chat(ADD, [False, True])).warnings == ()
    warnings = encoder.encode_chat(Chat(REASONED, [False, True], TOOLS, {"enable_thinking": True})).warnings
    assert [warning.split()[1] for warning in warnings] == ["reasoning", "tool", "chat_template_kwargs,"]
