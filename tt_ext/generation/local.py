"""The `Generator` for a model that runs in this process. It prepares the weights, and sizes the KV cache."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import psutil
import torch
from torch import Tensor

from tt_ext.attention.packed import PackedAttention
from tt_ext.data.batch import Batch
from tt_ext.data.samples import document
from tt_ext.errors import UserError
from tt_ext.generation.compiled_passes import CompiledPasses
from tt_ext.generation.compiled_rounding import CompiledRounding
from tt_ext.generation.continuous_batching import (
    CPU_PREFILL_TOKENS,
    PREFILL_TOKENS,
    BatcherOptions,
    ContinuousBatcher,
)
from tt_ext.generation.cuda_graphs import CudaGraphBackend, GraphedSteps
from tt_ext.generation.interface import Completion, Request, SamplingParams, StudentGenerator
from tt_ext.generation.kernel_attention import kernel_works
from tt_ext.generation.sampling import Sample, TokenSampler
from tt_ext.generation.slot_cache import KVCache, LayerShape, ShapeRecorder, bytes_per_token
from tt_ext.models.interface import CausalLM, Decoder
from tt_ext.models.lora import mergeable_layers, merged_bytes, running_merged
from tt_ext.models.rounding import round_stochastically
from tt_ext.runtime.execution_mode import ExecutionMode, Precision
from tt_ext.runtime.logging import logger
from tt_ext.runtime.torch_internals import without_fsdp_hooks
from tt_ext.runtime.world import World


def run_static_batch(
    model: CausalLM,
    mode: ExecutionMode,
    world: World,
    sampler: TokenSampler,
    samples: Sequence[Sample],
    use_own_cache: bool,
) -> Iterator[Sample]:
    """Yields each sample when it is no longer running. They may have new tokens already."""
    sequences = [np.array([*sample.request.tokens, *sample.new_tokens]) for sample in samples]
    decoder: Decoder
    if use_own_cache:
        decoder = model.own_cache_decoder(sequences, mode, world.device)
    else:
        decoder = _UncachedDecoder(model, sequences, mode, world.device)
    head, hidden = model.head(mode), decoder.start()
    while True:
        world.watchdog.progress("sampling")
        uniforms = np.array([sample.uniforms[len(sample.new_tokens)] for sample in samples])
        drawn = sampler.draw(head.logits(hidden), torch.from_numpy(uniforms).to(world.device))
        for sample, token in zip(samples, drawn.tolist(), strict=True):
            sample.append(token, sampler.params)
        kept = [slot for slot, sample in enumerate(samples) if sample.is_running]
        yield from [sample for sample in samples if not sample.is_running]
        if not kept:
            return
        if len(kept) < len(samples):
            samples, drawn = [samples[slot] for slot in kept], drawn[kept]
            decoder.keep(kept)
        hidden = decoder.append(drawn)


class _UncachedDecoder:
    """A `Decoder` that runs the whole sequences again for each token."""

    def __init__(
        self, model: CausalLM, sequences: Sequence[np.ndarray], mode: ExecutionMode, device: torch.device
    ) -> None:
        self.model, self.mode, self.device = model, mode, device
        self.sequences = [sequence.tolist() for sequence in sequences]

    def start(self) -> Tensor:
        # A supervised placeholder at the end asks for the hidden state of the token before it.
        documents = [document([*tokens, 0], [False] * len(tokens) + [True]) for tokens in self.sequences]
        batch = Batch.of(documents, self.device)
        return self.model.hidden_states(batch, batch.layout(PackedAttention(batch.lengths)), self.mode)

    def keep(self, slots: list[int]) -> None:
        self.sequences = [self.sequences[slot] for slot in slots]

    def append(self, tokens: Tensor) -> Tensor:
        for sequence, token in zip(self.sequences, tokens.tolist(), strict=True):
            sequence.append(token)
        return self.start()


# In batches of requests. One KV cache is sized for them, and runs empty before the next are read.
_READ_AHEAD = 64
# Of the free memory, for the KV cache and merged weights. The rest is for activations.
MEMORY_FRACTION = 0.7
_ALIGNMENT = 16  # of a slot's capacity. The GPU's attention kernel would copy a mask of another width.
_ACTIVATION_BYTES = 64  # of a prefill, for each token and hidden unit: three tensors of a wide MLP, in fp32


def local_generator(model: CausalLM, world: World, mode: ExecutionMode, batch_size: int) -> StudentGenerator:
    """`batch_size` is the most sequences that this rank decodes at once.

    Every rank must start each `generate` together, even with no request, because FSDP gathers the weights then.
    After that the ranks are independent. Do not run the model otherwise until the iterator has ended or is closed.
    """
    is_gpu, graphs = world.device.type == "cuda", None
    if is_gpu and os.environ.get("TT_EXT_CUDA_GRAPHS") != "0":
        graphs = GraphedSteps(CudaGraphBackend(world.device), model.weights.name)
    # Before Ampere, Triton's matmuls do not use the tensor cores.
    use_kernel = is_gpu and torch.cuda.get_device_capability(world.device) >= (8, 0)
    return LocalGenerator(model, world, mode, batch_size, is_gpu, graphs, use_kernel)


class LocalGenerator:
    def __init__(
        self,
        model: CausalLM,
        world: World,
        mode: ExecutionMode,
        batch_size: int,
        fixed_shapes: bool = False,
        graphs: GraphedSteps | None = None,
        use_kernel: bool = False,
    ) -> None:
        """`graphs` and `use_kernel` need `fixed_shapes`."""
        self.model, self.world, self.batch_size = model, world, batch_size
        self.fixed_shapes, self.graphs, self.use_kernel = fixed_shapes, graphs, use_kernel
        self.passes, self.rounding = CompiledPasses(model.weights.name), CompiledRounding()
        self._shapes: dict[Precision, list[LayerShape]] = {}
        self._notices: set[str] = set()
        self.sync_weights(mode)

    def sync_weights(self, mode: ExecutionMode) -> None:
        """It runs the trained model itself, so there is nothing to send."""
        # With one token for each sequence, rounding the activations to fp8 costs more than it saves.
        self.mode = replace(mode, compile=False, fp8_matmul=False)
        # Compiling saves launches, which cost little on a CPU.
        self._compiles = mode.compile and self.model.config.compile and self.fixed_shapes

    @torch.no_grad()  # On a generator, this gives the caller its own grad mode back at each `yield`.
    def generate(
        self, requests: Iterable[Request], params: SamplingParams
    ) -> Iterator[tuple[int, Completion]]:
        model, precision, stack = self.model, self.mode.precision, ExitStack()
        sampler = TokenSampler(params, model.spec.vocab_size, self.world.device)
        samples = itertools.starmap(self._new_sample, enumerate(requests))
        try:
            stack.enter_context(model.evaluating())
            stack.enter_context(model.gathered())
            # The pass also gathers weights, and casts those that are trained in full, before memory is measured.
            prepares = model.sharding is not None or not model.spec.has_adapters
            if prepares or precision not in self._shapes:
                self._shapes[precision] = gather_and_find_cache_shapes(model, self.mode, self.world.device)
            shapes = self._shapes[precision]
            stack.enter_context(without_fsdp_hooks(model.root))
            while chunk := list(itertools.islice(samples, _READ_AHEAD * self.batch_size)):
                with ExitStack() as merging:
                    budget = self._merge_weights(merging, chunk, shapes)
                    for sample in self._complete(chunk, sampler, shapes, budget):
                        yield sample.index, self._completion(sample, params)
        finally:
            # Closed as if all went well, so that an error or an early exit still leaves the model fit to train.
            stack.close()

    def _new_sample(self, index: int, request: Request) -> Sample:
        spec, length = self.model.spec, len(request.tokens)
        if length < 1 or request.max_new_tokens < 1:
            raise ValueError(f"Request {index} needs a prompt, and room for at least one new token.")
        if spec.has_position_table:
            if length >= spec.max_positions:
                raise UserError(
                    f"A prompt of {length:,} tokens leaves no room for an answer: {self.model.weights.name} has "
                    f"{spec.max_positions:,} positions. Lower tokenizer.max_seq_len."
                )
            request = replace(
                request, max_new_tokens=min(request.max_new_tokens, spec.max_positions - length)
            )
        limit = request.max_new_tokens
        if spec.max_packed_length is not None:
            limit = min(limit, spec.max_packed_length - length + 1)
        return Sample(index, request, limit)

    def _merge_weights(
        self, stack: ExitStack, samples: Sequence[Sample], shapes: Sequence[LayerShape]
    ) -> int:
        """Merges them if they fit beside a full KV cache. Returns the bytes that the cache may take."""
        budget = int(MEMORY_FRACTION * free_memory(self.world))
        layers, dtype = mergeable_layers(self.model.module), merged_dtype(self.model, self.mode)
        needed = merged_bytes(layers, dtype)
        cache_bytes = min(self.batch_size, len(samples)) * _capacity(samples) * bytes_per_token(shapes)
        # A model with its own cache has no shapes, so half of the budget is left for that.
        if needed + (cache_bytes if shapes else budget // 2) <= budget:
            stack.enter_context(
                running_merged(layers, dtype, self.rounding if self._compiles else round_stochastically)
            )
            return budget - needed
        if layers:
            self._notify(
                "merge",
                f"{self.model.weights.name} samples more slowly, because merged and dequantized copies of its "
                f"weights ({needed / 2**30:.1f} GiB) do not fit beside the KV cache.",
            )
        if (
            self.model.spec.has_adapters
            and self.model.sharding is None
            and self.model.root.has_master_weights
        ):
            # Adapters that are not merged run on copies, which the first pass may have yet to make.
            budget -= sum(p.numel() for p in self.model.trainable().values()) * self.model.dtype.itemsize
        return max(0, budget)

    def _complete(
        self, samples: Sequence[Sample], sampler: TokenSampler, shapes: Sequence[LayerShape], budget: int
    ) -> Iterator[Sample]:
        spec = self.model.spec
        cacheable = [sample for sample in samples if sample.is_running]
        if spec.can_use_kv_cache:
            ended = self._run_continuous(cacheable, sampler, shapes, budget)
        else:
            ended = self._run_static(cacheable, sampler, use_own_cache=spec.has_own_cache)
        # Past `max_packed_length` a cache is not exact, so these go on without one.
        too_long = [sample for sample in samples if not sample.is_running]
        for sample in ended:
            if sample.stopped or sample.non_finite or sample.limit == sample.request.max_new_tokens:
                yield sample
            else:
                too_long.append(sample)
        for sample in too_long:
            sample.limit = sample.request.max_new_tokens
            self._notify(
                "length",
                f"{self.model.weights.name} samples slowly past {spec.max_packed_length:,} tokens, where it "
                "cannot use a KV cache.",
            )
        yield from self._run_static(too_long, sampler, use_own_cache=False)

    def _run_continuous(
        self, samples: Sequence[Sample], sampler: TokenSampler, shapes: Sequence[LayerShape], budget: int
    ) -> Iterator[Sample]:
        use_kernel = (
            self.use_kernel
            and self.mode.fast_attention
            and kernel_works(frozenset(shapes), self.world.device)
        )
        for num_slots, group in self._groups_that_fit(samples, bytes_per_token(shapes), budget):
            cache = KVCache(shapes, num_slots, _capacity(group), self.world.device)
            try:
                options = self._batcher_options(use_kernel)
                yield from ContinuousBatcher(self.model, self.world, sampler, cache, options).run(group)
            finally:
                if self.graphs is not None:
                    self.graphs.release()
            del cache  # before the next is allocated

    def _batcher_options(self, use_kernel: bool) -> BatcherOptions:
        """Call it once the cache is allocated."""
        tokens = PREFILL_TOKENS if self.fixed_shapes else CPU_PREFILL_TOKENS
        if tokens * self.model.spec.hidden_size * _ACTIVATION_BYTES > free_memory(self.world):
            tokens //= 2
        mode = replace(self.mode, compile=self._compiles)
        return BatcherOptions(mode, tokens, self.fixed_shapes, use_kernel, self.graphs, self.passes)

    def _groups_that_fit(
        self, samples: Sequence[Sample], token_bytes: int, budget: int
    ) -> list[tuple[int, list[Sample]]]:
        """Each with its number of slots. Samples that are too long for a full batch run later, fewer at a time."""
        groups, num_slots = [], self.batch_size
        while samples:
            num_slots = min(num_slots, len(samples))
            if num_slots == 0:
                raise UserError(
                    f"The KV cache for one sequence of {_capacity(samples):,} tokens takes "
                    f"{_capacity(samples) * token_bytes / 2**30:.2f} GiB, and {budget / 2**30:.2f} GiB are free for "
                    "it. Lower on_policy.max_new_tokens or generate.max_new_tokens, or tokenizer.max_seq_len."
                )
            most_tokens = budget // (num_slots * token_bytes)
            if fitting := [sample for sample in samples if _capacity([sample]) <= most_tokens]:
                groups.append((min(num_slots, len(fitting)), fitting))
            if samples := [sample for sample in samples if _capacity([sample]) > most_tokens]:
                num_slots = max(num_slots // 2, budget // (_capacity(samples) * token_bytes))
        if groups and (len(groups) > 1 or groups[0][0] < min(self.batch_size, len(groups[0][1]))):
            self._notify(
                "slots",
                f"The KV cache does not fit {self.batch_size} sequences of {_capacity(groups[-1][1]):,} tokens, so "
                f"the longest are sampled {groups[-1][0]} at a time. A lower max_new_tokens allows more.",
            )
        return groups

    def _run_static(
        self, samples: Sequence[Sample], sampler: TokenSampler, use_own_cache: bool
    ) -> Iterator[Sample]:
        for start in range(0, len(samples), self.batch_size):
            batch = samples[start : start + self.batch_size]
            yield from run_static_batch(self.model, self.mode, self.world, sampler, batch, use_own_cache)

    def _completion(self, sample: Sample, params: SamplingParams) -> Completion:
        if sample.non_finite and not params.allow_non_finite:
            is_fp16 = self.mode.precision == "fp16"
            raise UserError(
                f"The logits of {self.model.weights.name} are not finite after {len(sample.new_tokens):,} tokens of "
                "an answer, so it cannot be sampled from. "
                + ("It may overflow fp16: use dtype=bf16 or dtype=fp32." if is_fp16 else "Check its weights.")
            )
        return Completion(sample.new_tokens, sample.stopped, sample.non_finite)

    def _notify(self, topic: str, message: str) -> None:
        if topic not in self._notices:
            self._notices.add(topic)
            logger.warning(message)


def gather_and_find_cache_shapes(
    model: CausalLM, mode: ExecutionMode, device: torch.device
) -> list[LayerShape]:
    """Runs one short forward pass, in which FSDP gathers the weights. Without our cache there are no shapes."""
    batch = Batch.of([], device)
    recorder = ShapeRecorder(batch.lengths)
    model.hidden_states(batch, batch.layout(recorder), mode)
    return recorder.shapes if model.spec.can_use_kv_cache else []


def merged_dtype(model: CausalLM, mode: ExecutionMode) -> torch.dtype:
    """Under autocast, fp32 weights would be cast again for each token."""
    return torch.float16 if mode.precision == "fp16" else model.dtype


def free_memory(world: World) -> int:
    """In bytes, with what torch's allocator holds but does not use. Ranks on the CPU share the host's memory."""
    device = world.device
    if device.type != "cuda":
        return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def _capacity(samples: Sequence[Sample]) -> int:
    """The tokens that a slot must hold. A sample's last token is never an input."""
    most = max(len(sample.request.tokens) + sample.limit - 1 for sample in samples)
    return -(-most // _ALIGNMENT) * _ALIGNMENT
