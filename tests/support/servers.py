"""Stand-ins for llama.cpp, vLLM and SGLang on loopback, which run a tiny model through transformers.

Each follows its server's source (llama.cpp b9222, vLLM 0.35, SGLang 1.0.1) in the routes, the defaults that a
client must override, and the ways in which a wrongly started server answers.
"""

import base64
import json
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import torch.nn.functional as F
import transformers


class Refusal(Exception):
    def __init__(self, status, message="", headers=()):
        self.status, self.message, self.headers = status, message, dict(headers)


class StandIn:
    """`fault(path, body, reply)` may change a reply, return bytes in its place, or raise a `Refusal`."""

    def __init__(
        self, folder, name=None, dtype=torch.float32, context=4096, api_key=None, delay=0.0, **options
    ):
        self.name, self.context, self.api_key, self.delay = name or str(folder), context, api_key, delay
        self.options, self.port, self.fault = options, 0, None
        self.requests, self.authorizations = [], set()
        self.load(folder, dtype)

    def load(self, folder, dtype=torch.float32):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def start(self):
        self._http = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler, bind_and_activate=False)
        self._http.request_queue_size, self._http.stand_in, self._http.connections = 128, self, []
        self._http.handle_error = lambda *_: None  # A client that has timed out breaks the pipe.
        self._http.server_bind()
        self._http.server_activate()
        self.port = self._http.server_port
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def stop(self):
        self._http.shutdown()
        self._http.server_close()
        for connection in self._http.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def answer(self, path, body, authorization):
        self.authorizations.add(authorization)
        if self.api_key and authorization != f"Bearer {self.api_key}":
            raise Refusal(401, f"Invalid API Key: {authorization}")
        if (route := getattr(self, "on" + path.replace("/", "_"), None)) is None:
            raise Refusal(404, "Not Found")
        self.requests.append((path, body))
        with torch.no_grad():
            reply = route(body)
        if body is not None:
            time.sleep(self.delay)
        return (self.fault(path, body, reply) if self.fault else None) or reply

    def states(self, tokens):
        return self.model.base_model(torch.tensor([tokens])).last_hidden_state[0].float()

    def log_probs(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)

    def sample(self, tokens, limit, temperature, top_k, seed, stop_ids, bias):
        generator, new = torch.Generator().manual_seed(seed or 0), []
        while len(new) < limit and not (new and new[-1] in {*stop_ids, self.model.config.eos_token_id}):
            logits = self.log_probs(tokens + new)[-1]
            for token, value in (bias or {}).items():
                logits[int(token)] += value
            if top_k > 0:
                logits[logits < logits.topk(top_k).values[-1]] = -torch.inf
            probabilities = (logits / max(temperature, 1e-6)).softmax(-1)
            new.append(int(torch.multinomial(probabilities, 1, generator=generator)))
        return new


class LlamaCpp(StandIn):
    """Options: embeddings, pooling, ubatch, size, and normalises for a build that ignores embd_normalize."""

    def on_v1_models(self, _body):
        meta = {"n_vocab": self.model.config.vocab_size, "n_embd": self.model.config.hidden_size}
        meta["size"] = self.options.get("size", 4 * self.model.num_parameters())
        return {"data": [{"id": self.name, "owned_by": "llamacpp", "meta": meta}]}

    def on_props(self, _body):
        return {"default_generation_settings": {"n_ctx": self.context}, "total_slots": 2}

    def on_detokenize(self, body):
        return {"content": self.tokenizer.decode(body["tokens"])}

    def on_tokenize(self, body):
        return {"tokens": self.tokenizer.encode(body["content"], add_special_tokens=False)}

    def on_embeddings(self, body):
        tokens = body["content"]
        if not self.options.get("embeddings", True):
            raise Refusal(501, "This server does not support embeddings. Start it with `--embeddings`")
        if len(tokens) > self.options.get("ubatch", self.context):
            raise Refusal(
                500, f"input ({len(tokens)} tokens) is too large to process. increase the batch size"
            )
        states = self.states(tokens)
        if self.options.get("pooling", "none") == "mean":
            states = states.mean(0, keepdim=True)
        if self.options.get("normalises"):
            states = F.normalize(states, dim=1)
        return [{"index": 0, "embedding": states.tolist()}]

    def on_completion(self, body):
        prompt, top_k = body["prompt"], 40 if "top_k" in body.get("samplers", ["top_k"]) else 0
        settings = body.get("temperature", 0.8), top_k, body.get("seed"), (), body.get("logit_bias")
        new = self.sample(prompt, body["n_predict"], *settings)
        if "\ufffd" in (text := self.tokenizer.decode(new)) and "chat_parser" not in body:
            raise Refusal(500, f"Failed to parse input at pos 0: {text}")
        reply = {"content": text, "tokens": new if body.get("return_tokens") else []}
        if k := body.get("n_probs"):
            values, ids = self.log_probs(prompt)[-1].topk(k)
            top = [{"id": n, "logprob": x} for n, x in zip(ids.tolist(), values.tolist(), strict=True)]
            reply["completion_probabilities"] = [{"id": new[0], "top_logprobs": top}]
        return reply


class Vllm(StandIn):
    """Options: task, which is "token_embed" or "embed" for a pooling server, or "generate"; max_logprobs; adapters."""

    def on_v1_models(self, _body):
        card = {"id": "alias", "owned_by": "vllm", "root": self.name, "max_model_len": self.context}
        adapter = card | {"parent": "alias", "max_model_len": None}
        adapters = [adapter | {"id": x, "root": x} for x in self.options.get("adapters", ())]
        return {"data": [card, *adapters]}

    def on_detokenize(self, body):
        return {"prompt": self.tokenizer.decode(body["tokens"])}

    def on_pooling(self, body):
        task = self.options.get("task", "token_embed")
        if task == "generate":
            raise Refusal(404, "Not Found")
        if body.get("task", task) != task:
            raise Refusal(
                400, f"Try switching the model's pooling_task via --pooler-config.task {body['task']}."
            )
        self._check_length(len(body["input"]))
        states = self.states(body["input"])
        if body.get("use_activation") is not False:
            states = F.normalize(states, dim=1)
        is_base64 = body.get("encoding_format") == "base64"
        data = base64.b64encode(states.numpy().tobytes()).decode() if is_base64 else states.tolist()
        return {"model": "alias", "data": [{"index": 0, "object": "pooling", "data": data}]}

    def on_v1_completions(self, body):
        if self.options.get("task") != "generate":
            raise Refusal(404, "Not Found")
        prompt, limit = body["prompt"], body.get("max_tokens", 16)
        if limit > self.context:
            limits = (
                f"max_tokens={limit} cannot be greater than max_model_len=max_total_tokens={self.context}"
            )
            raise Refusal(400, f"{limits}. Please request fewer output tokens.")
        self._check_length(len(prompt) + limit)
        # The 20 stands for a top_k in generation_config.json.
        settings = body.get("temperature", 1), body.get("top_k", 20), body.get("seed")
        new = self.sample(prompt, limit, *settings, body.get("stop_token_ids", ()), body.get("logit_bias"))
        choice = {
            "text": self.tokenizer.decode(new),
            "token_ids": new if body.get("return_token_ids") else None,
        }
        if (k := body.get("prompt_logprobs")) is not None:
            if k > (most := self.options.get("max_logprobs", 20)):
                raise Refusal(
                    400, f"Requested prompt logprobs of {k}, which is greater than max allowed: {most}"
                )
            choice["prompt_logprobs"] = [None] + [
                {
                    str(n): {"logprob": max(float(row[n]), -9999.0)}
                    for n in [token, *row.topk(k).indices.tolist()]
                }
                for token, row in zip(prompt[1:], self.log_probs(prompt), strict=False)
            ]
        return {"model": "alias", "choices": [choice]}

    def _check_length(self, length):
        if length > self.context:
            raise Refusal(400, f"This model's maximum context length is {self.context} tokens.")


class Sglang(StandIn):
    """Options: hidden_states, chunk for chunked prefill, before_norm as some of its models return,
    quantization, and started_with for the model that it had before an update of its weights.
    """

    _last_prompt = ()

    def on_v1_models(self, _body):
        return {
            "data": [{"id": "alias", "owned_by": "sglang", "root": "alias", "max_model_len": self.context}]
        }

    def on_server_info(self, _body):
        chunk = self.options.get("chunk", -1)
        started = {
            "model_path": self.options.get("started_with", self.name),
            "quantization": self.options.get("quantization"),
        }
        return started | {"max_req_input_len": self.context - 6, "chunked_prefill_size": chunk}

    def on_model_info(self, _body):
        return {"model_path": self.name, "weight_version": "default"}

    def on_detokenize(self, body):
        return {"text": self.tokenizer.decode(body["tokens"])}

    def on_generate(self, body):
        prompt, sampling = body["input_ids"], body["sampling_params"]
        if len(prompt) > self.context - 6:
            raise Refusal(400, f"Input length ({len(prompt)} tokens) exceeds the maximum allowed length")
        settings = sampling.get("temperature", 1), sampling.get("top_k", 20), sampling.get("sampling_seed")
        stop_ids, bias = sampling.get("stop_token_ids", ()), sampling.get("logit_bias")
        new = self.sample(prompt, sampling["max_new_tokens"], *settings, stop_ids, bias)
        meta = {"finish_reason": {"type": "length"}, "prompt_tokens": len(prompt)}
        start = body.get("logprob_start_len", -1) if body.get("return_logprob") else -1
        pairs = zip(prompt[:-1], self._last_prompt, strict=False)
        cached = sum(torch.tensor([a == b for a, b in pairs]).cumprod(0).tolist())
        cached, self._last_prompt = int(cached if start < 0 else min(cached, start)), prompt
        if body.get("return_hidden_states"):
            if not self.options.get("hidden_states", True):
                raise Refusal(400, "The server is not configured to return hidden states.")
            states = self.states(prompt)[cached:]
            if self.options.get("before_norm"):
                states = 3 * states / self.model.base_model.norm.weight
            if (chunk := self.options.get("chunk", -1)) > 0:
                states = states.split(chunk)[-1]
            meta["hidden_states"] = [states.tolist()][: len(new)]
        if k := body.get("top_logprobs_num"):
            values, ids = self.log_probs(prompt)[max(start, 0) : -1].topk(k)
            rows = zip(values.tolist(), ids.tolist(), strict=True)
            meta["input_top_logprobs"] = [None] + [
                [[x, n, None] for x, n in zip(*r, strict=True)] for r in rows
            ]
        return {"text": self.tokenizer.decode(new), "output_ids": new, "meta_info": meta}


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def setup(self):
        super().setup()
        self.server.connections.append(self.connection)

    def do_GET(self):
        self._respond(None)

    def do_POST(self):
        self._respond(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def _respond(self, body):
        status, headers = 200, {}
        try:
            reply = self.server.stand_in.answer(self.path, body, self.headers["Authorization"])
        except Refusal as refusal:
            status, headers, reply = refusal.status, refusal.headers, {"error": {"message": refusal.message}}
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_arguments):
        pass
