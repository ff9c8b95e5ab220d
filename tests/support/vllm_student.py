"""A stand-in for a `vllm serve` that takes new weights. It follows the source of vLLM 0.32 and 0.36.

It reads the files as vLLM does, by the checkpoint's names, and runs them through transformers.
"""

import copy
import json
import sys
import threading
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from support.runs import weights_in
from support.servers import Refusal, StandIn


class StudentServer(StandIn):
    """Options: max_lora_rank, 0 for no `--enable-lora`; dev_mode; has_pip; `device` and `settings` for /server_info.

    `before(path, body)` runs before each request, and may wait, restart the server, or raise a `Refusal`.
    """

    def __init__(self, folder, dtype=torch.float32, **options):
        self.folder, self.dtype, self.before, self._lock = Path(folder), dtype, None, threading.RLock()
        self.loads = []  # "adapter" or "merged", for each version that it has been given
        self.sampled = []  # the number of loads until then, and the request
        self.tokens = 0
        super().__init__(folder, dtype=dtype, **options)

    def load(self, folder, dtype=None):
        self._started_with = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=self.dtype)
        self.restart()

    def restart(self):
        self.model, self.adapters, self.version = self._started_with, {}, "default"

    def answer(self, path, body, authorization):
        path = path.partition("?")[0]
        if self.before:
            self.before(path, body)
        if not (self.options.get("dev_mode", True) or path.startswith("/v1/")):
            raise Refusal(404, "Not Found")
        with self._lock:
            try:
                return super().answer(path, body, authorization)
            except (RuntimeError, OSError, ValueError, TypeError, AttributeError, AssertionError) as error:
                raise Refusal(500, repr(error)) from error

    def on_v1_models(self, _body):
        card = {"id": "alias", "owned_by": "vllm", "root": self.name, "max_model_len": self.context}
        return {"data": [card, *({"id": name, "parent": "alias"} for name in self.adapters)]}

    def on_server_info(self, _body):
        if not self.options.get("has_pip", True):
            raise Refusal(500, "Could not collect pip list output (pip or uv module not available)")
        model = {"dtype": str(self.dtype), "quantization": None} | self.options.get("settings", {})
        rank = self.options.get("max_lora_rank", 16)
        config = {"model_config": model, "lora_config": {"max_lora_rank": rank} if rank else None}
        return {
            "vllm_config": config | {"device_config": {"device_type": self.options.get("device", "cuda")}}
        }

    def on_health(self, _body):
        return b" "

    on_abort_requests = on_sleep = on_wake_up = on_health

    def on_metrics(self, _body):
        return f'vllm:generation_tokens_total{{engine="0"}} {self.tokens}.0\n'.encode()

    def on_weight_info(self, _body):
        return {"weight_version": self.version}

    def on_update_weight_version(self, body):
        self.version = body["new_version"]
        return {"success": True}

    def on_collective_rpc(self, body):
        assert body["method"] == "reload_weights"
        folder = Path(body["kwargs"]["weights_path"])
        self.received = {name: x.clone() for name, x in weights_in(folder).items()}
        self.model = type(self.model).from_pretrained(
            None, config=self.model.config, state_dict=dict(self.received), dtype=self.dtype
        )
        self.loads.append("merged")
        return {"results": [None]}

    def on_v1_load_lora_adapter(self, body):
        if not self.options.get("max_lora_rank", 16):
            raise Refusal(404, "Not Found")
        folder, model = Path(body["lora_path"]), copy.deepcopy(self.model)
        config = json.loads((folder / "adapter_config.json").read_text())
        factors = load_file(folder / "adapter_model.safetensors")
        for name in (name for name in factors if name.endswith(".lora_A.weight")):
            update = factors[name.replace("lora_A", "lora_B")].float() @ factors[name].float()
            layer = model.get_submodule(name.removeprefix("base_model.model.").removesuffix(".lora_A.weight"))
            layer.weight += config["lora_alpha"] / config["r"] * update
        self.adapters[body["lora_name"]] = model
        self.loads.append("adapter")
        return b"Success"

    def on_v1_unload_lora_adapter(self, body):
        del self.adapters[body["lora_name"]]
        return b"Success"

    def model_for(self, name):
        if name != "alias" and name not in self.adapters:
            raise Refusal(404, f"The model `{name}` does not exist.")
        return self.adapters.get(name, self.model)

    def on_v1_completions(self, body):
        model, prompt, new, log_probs = self.model_for(body["model"]), body["prompt"], [], []
        if len(prompt) + body["max_tokens"] > self.context:
            raise Refusal(400, f"This model's maximum context length is {self.context} tokens.")
        self.sampled.append((len(self.loads), body))
        stops = {*body["stop_token_ids"], *([] if body.get("ignore_eos") else [model.config.eos_token_id])}
        generator = torch.Generator().manual_seed(body["seed"])
        while len(new) < body["max_tokens"] and not (new and new[-1] in stops):
            raw = model(torch.tensor([prompt + new]), use_cache=False).logits[0, -1].float().log_softmax(-1)
            if not raw.isfinite().all():
                raise Refusal(400, "Out of range float values are not JSON compliant: nan")
            logits = raw.clone()
            for token, bias in (body.get("logit_bias") or {}).items():
                logits[int(token)] += bias
            if temperature := body["temperature"]:
                new.append(int(torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator)))
            else:
                new.append(int(logits.argmax()))
            log_probs.append(max(float(raw[new[-1]]), -9999.0))
            self.tokens += 1
        return {"choices": [{"token_ids": new, "logprobs": {"token_logprobs": log_probs}}]}


# It passes its socket on to a stand-in in the test's process, and so starts at once.
_PROGRAM = """#!{python} -S
import json, os, socket, sys, threading

with open({record!r}, "a") as file:
    print(json.dumps({{"pid": os.getpid(), "arguments": sys.argv[1:], "environment": dict(os.environ)}}), file=file)
if "--no-such-option" in sys.argv:
    sys.exit("vllm: error: unrecognized arguments: --no-such-option")

def forward(source, target):
    try:
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)
    except OSError:
        pass

listener = socket.socket(socket.AF_UNIX)
listener.bind(sys.argv[sys.argv.index("--uds") + 1])
listener.listen(64)
while True:
    pair = listener.accept()[0], socket.create_connection(("127.0.0.1", {port}))
    pair[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for ends in (pair, pair[::-1]):
        threading.Thread(target=forward, args=ends, daemon=True).start()
"""


def write_program(folder, server):
    """A `vllm` program. Returns its path, and that of a file with a line for each of its starts."""
    program, record = folder / "vllm", folder / "starts.jsonl"
    program.write_text(_PROGRAM.format(python=sys.executable, record=str(record), port=server.port))
    program.chmod(0o755)
    return program, record
