"""Adds up what the trainer does in a run: its steps, sampling, validations and scoring of checkpoints."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tt_ext.config.blocks import TeacherConfig, TrainingConfig
from tt_ext.data.batch import in_parts, supervised_count
from tt_ext.data.corpus import in_packs, permutation
from tt_ext.data.loader import Microbatches
from tt_ext.data.samples import Document, answer_spans, document, without_prompts
from tt_ext.models.interface import CausalLM
from tt_ext.planner.roofline import PCIE, Cost, Device, ModelCosts, Shape, in_parallel, total
from tt_ext.planner.sampling import BYTES_PER_MERGED_WEIGHT, Sample, SamplingCosts
from tt_ext.planner.simulation import Footprint
from tt_ext.planner.workload import Packs, Workload
from tt_ext.teacher.teacher import Teacher
from tt_ext.training.best_checkpoint import FEW_DOCUMENTS, SAMPLE_PACKS, STEPS_BETWEEN_SAMPLES, TRAINING_PACKS
from tt_ext.training.run import Models
from tt_ext.training.step import CPU_TOKENS
from tt_ext.training.trainer import FIRST_EARLY_SAVE
from tt_ext.training.validation import MICROBATCHES_PER_SAMPLING

# A longer run is estimated from this many of its steps, or of its tokens.
_MAX_STEPS, _MAX_TOKENS = 128, 2**21
# Steps picked at its multiples are spread evenly, and never line up with a period such as an epoch.
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_BYTES_PER_TRAINED_WEIGHT = 44  # in fp32: the gradient's norm and clipping, and AdamW's reads and writes
_BYTES_PER_ROUNDED_WEIGHT = 80  # for `qat`: to set it aside, round it in eager operations, and put it back
_INPUTS_PER_HIDDEN, _KERNELS_PER_INPUT = 9, 5  # of a Llama block's linear layers, and of GPTQ's inner loop
# How often the loss reads or writes a chunk's logits, with the Triton kernel and without it.
_LOGIT_PASSES_FUSED, _LOGIT_PASSES_EAGER = 6, 16


@dataclass(frozen=True)
class RunCost:
    steps: int
    tokens: int  # of the training data, supervised or not, over all epochs
    training: Cost
    validations: int
    validation: Cost
    scoring: Cost

    @property
    def everything(self) -> Cost:
        return self.training + self.validation + self.scoring


@dataclass(frozen=True)
class TeacherCosts:
    config: TeacherConfig
    layers: ModelCosts | None  # None unless they can run on the run's own GPUs, in a step or for its cache
    head_flops: int  # for each supervised token
    cache_bytes_per_token: int

    @classmethod
    def of(cls, teacher: Teacher, student: ModelCosts, device: Device) -> "TeacherCosts":
        config, model, hidden_size = teacher.config, teacher.backend.model, teacher.backend.hidden_size
        layers = student if model else None
        if model and model.config.role == "teacher":
            layers = ModelCosts(model, model.config.component, device, _uses_fp8(model, device))
        top_k = config.cache_top_k if config.cache else config.is_served and config.server.top_k
        cache_bytes = 8 * config.cache_top_k + 4 if config.cache_top_k else hidden_size * device.itemsize
        return cls(config, layers, 0 if top_k else 2 * hidden_size * teacher.profile.vocab_size, cache_bytes)

    @property
    def lacks_cache(self) -> bool:
        return self.config.cache is not None and not any(
            Path(self.config.cache).expanduser().glob("*.safetensors")
        )


def _uses_fp8(model: CausalLM, device: Device) -> bool:
    has_frozen_layers = model.config.role == "teacher" or model.spec.has_adapters
    return model.config.fp8_matmul and has_frozen_layers and device.hardware.gpu is not None


class Schedule:
    def __init__(
        self,
        config: TrainingConfig,
        run: Models,
        max_seq_len: int,
        device: Device,
        footprint: Footprint,
        answer_length: int | None,
        server_gpus: int,
    ) -> None:
        """`run` has models that are not yet loaded or sharded. `answer_length` is the samples' mean."""
        self.config, self.model_config, self.max_seq_len = config, run.student.config, max_seq_len
        self.device, self.footprint, self.answer_length, self.ranks = (
            device,
            footprint,
            answer_length,
            device.hardware.ranks,
        )
        self.student = ModelCosts(
            run.student, run.student.config.component, device, _uses_fp8(run.student, device)
        )
        self.sampling = SamplingCosts(
            self.student, config.on_policy, self.model_config.compile, footprint, server_gpus
        )
        self.teachers = {
            name: TeacherCosts.of(one, self.student, device) for name, one in run.teachers.items()
        }
        self._in_steps = {
            name: x.layers for name, x in self.teachers.items() if x.layers and not x.config.cache
        }
        self._widest = max(model.spec.hidden_size for model in (self.student, *self._in_steps.values()))

    def cost_of(self, workload: Workload) -> RunCost:
        config, train = self.config, workload.train
        per_step = config.batch_size * config.gradient_accumulation_steps * self.ranks
        per_epoch = min(math.ceil(train.count / per_step), config.max_steps_per_epoch or math.inf)
        by_epochs = (
            math.inf if config.epochs is None and config.max_steps else per_epoch * (config.epochs or 1)
        )
        steps, per_epoch = int(min(by_epochs, config.max_steps or math.inf)), int(per_epoch)
        epochs, rest = divmod(steps, per_epoch)
        packs_read = epochs * min(train.count, per_epoch * per_step) + rest * per_step

        @functools.cache
        def order(epoch: int) -> np.ndarray:
            count = train.num_known
            return (
                permutation(count, config.stored["seed"] or 0, epoch) if config.shuffle else np.arange(count)
            )

        def batches_of(step: int) -> list[Microbatches]:
            epoch, start = step // per_epoch, step % per_epoch * per_step
            numbers = [n % train.num_known for n in range(start, min(start + per_step, train.count))]
            return self._by_rank(train, order(epoch)[numbers].tolist(), config.batch_size)

        limit = _how_many(per_step * train.tokens / train.count)
        training, on_policy_steps = Cost(), config.on_policy.num_due(steps, steps)
        if steps <= limit:
            for step in range(steps):
                training += self._step(
                    batches_of(step), config.on_policy.is_due(step + 1, steps), workload.is_packed
                )
        else:
            # An epoch's last step may be short, so it is counted on its own.
            num_short = epochs if per_epoch * per_step > train.count else 0
            per_full = per_epoch - bool(num_short)
            spread = [int(n * _GOLDEN_RATIO % 1 * (steps - num_short)) for n in range(limit) if per_full]
            full = [n // per_full * per_epoch + n % per_full for n in spread]
            short = [epoch * per_epoch + per_epoch - 1 for epoch in range(min(num_short, limit // 4 + 1))]
            for chosen, count in ((full, steps - num_short), (short, num_short)):
                for is_due, share in ((False, 1 - on_policy_steps / steps), (True, on_policy_steps / steps)):
                    if share and count:
                        costs = (self._step(batches_of(step), is_due, workload.is_packed) for step in chosen)
                        training += total(costs) * (share * count / len(chosen))

        training += self._calibration(train)
        every = config.run_val_every_n_steps
        has_validation = workload.validation or workload.validation_prompts
        validations = 1 + math.ceil(steps / (every or steps)) if has_validation else 0
        if has_validation and config.on_policy.first_stage(steps) % (every or steps):
            validations += 1
        validation = self._evaluate(workload.validation, config.batch_size, on_samples=False)
        if config.on_policy.has_own_objective:
            validation += self._evaluate(workload.validation, config.batch_size, on_samples=True)
        validation += self._evaluate(workload.validation_prompts, config.batch_size, on_samples=True)
        return RunCost(
            steps,
            round(train.tokens * packs_read / train.count),
            training,
            validations,
            (validation * validations).as_part("validation"),
            self._scoring(workload, steps, training.total_seconds / steps).as_part("scoring checkpoints"),
        )

    def _calibration(self, train: Packs) -> Cost:
        """A training pass over its tokens, with the Hessians for the teacher. Then each input is rounded in turn."""
        tokens, student = min(self.model_config.qat.calibration_tokens, train.tokens), self.student
        if not tokens:
            return Cost()
        batches = math.ceil(tokens * train.count / train.tokens / self.ranks)
        kernels = student.layers * _INPUTS_PER_HIDDEN * student.spec.hidden_size * _KERNELS_PER_INPUT
        rounding = self.device.launched(self.device.work("calibration", kernels=kernels))
        passes = self._microbatch(train.known(0), True) * batches
        return Cost(passes.seconds, passes.flops).as_part("calibration") + rounding.as_part("calibration")

    def cache_cost(self, workload: Workload, name: str) -> Cost:
        """Of `cache_teacher`, which runs the teacher once over the training and validation data."""

        def run(documents: list[Document]) -> Cost:
            return self.device.launched(self._teacher_layers(name, documents))

        def on_ranks(by_rank: list[Microbatches]) -> Cost:
            return in_parallel([total(map(run, batches)) for batches in by_rank])

        return total(self._over(packs, 1, 1, on_ranks) for packs in (workload.train, workload.validation))

    def _by_rank(self, packs: Packs, numbers: Sequence[int], batch_size: int) -> list[Microbatches]:
        size = batch_size * self.ranks
        groups = [numbers[start : start + size] for start in range(0, len(numbers), size)]
        return [packs.take(group[rank :: self.ranks] for group in groups) for rank in range(self.ranks)]

    def _step(self, by_rank: list[Microbatches], is_on_policy: bool, is_packed: bool) -> Cost:
        documents, size = [list(itertools.chain(*batches)) for batches in by_rank], self.config.batch_size
        sampling = Cost()
        if is_on_policy or all(doc.is_prompt for doc in itertools.chain(*documents)):
            sampling, by_document = self._sample(documents)
            by_rank = [
                in_packs(samples, size * self.max_seq_len)
                if is_packed
                else [samples[start : start + size] for start in range(0, len(samples), size)]
                for samples in by_document
            ]
        by_rank = [without_prompts(batches) for batches in by_rank]
        if (
            self.device.hardware.gpu is None
            and self.ranks == 1
            and self.student.spec.router_loss_coef is None
        ):
            by_rank = [[part for batch in by_rank[0] for part in in_parts(batch, CPU_TOKENS)]]
        cost = in_parallel([total(self._microbatch(batch, True) for batch in batches) for batches in by_rank])
        cost += self._update()
        return self.sampling.beside(sampling, cost.total_seconds) + cost

    def _microbatch(self, documents: list[Document], is_training: bool) -> Cost:
        config, student, device = self.model_config, self.student, self.device
        shape, flops = (
            student.shape(documents, self._widest),
            student.spec.flops if is_training else student.forward,
        )
        recomputes = is_training and (
            config.enable_activation_checkpointing or config.enable_activation_offloading
        )
        cost = total(self._teacher_layers(name, documents) for name in self._in_steps)
        cost += student.run_layers("student's layers", shape, flops, config.compile, fp8=True)
        cost += student.attend("attention", shape.lengths, flops)
        cost += student.dequantize(shape.passes * (1 + is_training + recomputes), config.compile)
        if recomputes:
            cost += student.run_layers("recomputation", shape, student.forward, config.compile, fp8=True)
            cost += student.attend("recomputation", shape.lengths, student.forward)
        if is_training and config.enable_activation_offloading and device.hardware.gpu:
            inputs = student.layers * shape.tokens * student.spec.hidden_size * device.itemsize
            cost += Cost({"offloading": 2 * inputs / PCIE})
        outputs = {name: supervised_count(_views(documents, name)) for name in self.teachers}
        heads = flops.per_supervised_token * shape.outputs
        heads += sum(teacher.head_flops * outputs[name] for name, teacher in self.teachers.items())
        is_fused = device.hardware.gpu and not any(
            teacher.config.alignment for teacher in self.teachers.values()
        )
        logits = shape.outputs * student.spec.vocab_size * device.itemsize
        passes = _LOGIT_PASSES_FUSED if is_fused else _LOGIT_PASSES_EAGER
        cost += device.work("heads and loss", heads, logits * passes)
        cost = device.launched(cost)
        # FSDP gathers the next layer while this one runs, so only the excess is waited for.
        waiting = self._gathering_seconds(shape, is_training) - cost.total_seconds
        counts = {f"supervised_tokens/{name}": float(count) for name, count in outputs.items()}
        counts = counts | {"supervised_tokens": float(shape.outputs)} if is_training else {}
        return cost + Cost({"communication": max(0.0, waiting)}, counts=counts)

    def _teacher_layers(self, name: str, documents: list[Document]) -> Cost:
        teacher, compiled, views = (
            self.teachers[name].layers,
            self.model_config.compile,
            _views(documents, name),
        )
        if teacher is None or (documents and not views):
            return Cost()
        shape = teacher.shape(views, self._widest)
        flops = teacher.base_model if teacher is self.student else teacher.forward
        return (
            teacher.run_layers("teacher's layers", shape, flops, compiled, fp8=True)
            + teacher.attend("attention", shape.lengths, flops)
            + teacher.dequantize(shape.passes, compiled)
        )

    def _gathering_seconds(self, shape: Shape, is_training: bool) -> float:
        """Of one micro-batch's collectives: the weights that are sharded, and full gradients."""
        config, student, shard_size = self.model_config, self.student, self.footprint.fsdp_shard_size
        gradients = 4 * student.trained if is_training and not student.spec.has_adapters else 0
        weights = 0.0
        if self.footprint.frozen_weights == "shard":
            gathers = 1 + (is_training and config.fsdp_reshard_after_forward)
            weights = gathers * (student.frozen_bytes + student.trained * self.device.itemsize)
            weights += sum(teacher.frozen_bytes for teacher in self._in_steps.values())
        size = shape.passes * weights + gradients
        from_host = size / shard_size / PCIE if config.fsdp_cpu_offload and self.ranks > 1 else 0
        return size * (1 - 1 / shard_size) / self.device.link(shard_size) + from_host

    def _update(self) -> Cost:
        """The optimizer, and the collectives that run once a step, which little can overlap."""
        device, student, shard_size = self.device, self.student, self.footprint.fsdp_shard_size
        gathered = student.trained * device.itemsize if self.footprint.frozen_weights == "replicate" else 0
        reduced = 4 * student.trained if student.spec.has_adapters else 0
        seconds = (gathered + reduced) * (1 - 1 / shard_size) / device.link(shard_size)
        # An all-reduce between the replicas sends each shard twice.
        between_replicas = 2 * 4 * student.trained / shard_size * (1 - shard_size / self.ranks)
        seconds += between_replicas / device.link(self.ranks)
        update = device.work("optimizer", traffic=student.trained * _BYTES_PER_TRAINED_WEIGHT / shard_size)
        if self.model_config.qat.scheme:
            frozen = student.frozen / (shard_size if self.footprint.frozen_weights == "shard" else 1)
            traffic = (student.trained / shard_size + frozen) * _BYTES_PER_ROUNDED_WEIGHT
            traffic += frozen * BYTES_PER_MERGED_WEIGHT
            update += device.work("rounding", traffic=traffic)
        return update + Cost({"communication": seconds if self.ranks > 1 else 0})

    def _sample(self, by_rank: list[list[Document]]) -> tuple[Cost, list[list[Document]]]:
        """The cost of answering each rank's documents, and stand-ins for the samples."""
        samples = [
            list(map(self._as_sampled, itertools.count(), documents, self._given_lengths(len(documents))))
            for documents in by_rank
        ]
        requests = [
            [Sample(doc.tokens[~doc.supervised], int(doc.supervised.sum())) for doc in own] for own in samples
        ]
        return self.sampling.of(requests), samples

    def _given_lengths(self, count: int) -> Sequence[int | None]:
        """Spread evenly around `answer_length`, as far as the limit allows: a step waits for its longest sample."""
        if (mean := self.answer_length) is None or count == 1:
            return [mean] * count
        reach = max(0, min(mean - 1, self.config.on_policy.max_new_tokens - mean))
        return (mean + np.linspace(-reach, reach, count).round().astype(int))[permutation(count, 0)].tolist()

    def _as_sampled(self, number: int, doc: Document, given_length: int | None) -> Document:
        """Its prompt as `Rollouts` finds it, with an answer as long as its own, or else as long as may be."""
        limit, prompt = self.config.on_policy.max_new_tokens, doc.prompt
        spans = answer_spans(doc)
        answer = spans[-1].stop - spans[-1].start if spans else limit
        if not doc.is_prompt and len(prompt) <= 1:
            prompt = doc.tokens[: max(1, len(doc.tokens) // 2)]
            answer = len(doc.tokens) - len(prompt)
        answer = max(1, min(given_length or answer, limit, self.max_seq_len - len(prompt)))

        def answered(prompt: np.ndarray) -> Document:
            tokens = np.concatenate([prompt, np.full(answer, -1 - number)])  # No two samples are alike.
            return document(tokens, np.arange(len(tokens)) >= len(prompt))

        view = doc.teacher_view and answered(doc.teacher_view.prompt)
        return answered(prompt)._replace(teacher_view=view, teacher_id=doc.teacher_id)

    def _evaluate(self, packs: Packs | None, batch_size: int, on_samples: bool) -> Cost:
        """Forward passes over all the packs, with their own answers or with the student's."""

        def on_ranks(by_rank: list[Microbatches]) -> Cost:
            cost = Cost()
            if on_samples:
                cost, by_document = self._sample([list(itertools.chain(*batches)) for batches in by_rank])
                by_rank = [
                    [list(itertools.islice(samples, len(batch))) for batch in batches]
                    for batches, samples in zip(by_rank, map(iter, by_document), strict=True)
                ]
            return cost + in_parallel(
                [total(self._microbatch(b, False) for b in batches) for batches in by_rank]
            )

        return self._over(packs, batch_size, MICROBATCHES_PER_SAMPLING if on_samples else 1, on_ranks)

    def _over(
        self,
        packs: Packs | None,
        batch_size: int,
        microbatches: int,
        cost_of: Callable[[list[Microbatches]], Cost],
    ) -> Cost:
        """Sums `cost_of` over rounds of so many micro-batches on each rank, or estimates the sum from some."""
        if packs is None:
            return Cost()
        size = batch_size * microbatches * self.ranks

        def one(index: int) -> Cost:
            numbers = range(index * size, min((index + 1) * size, packs.count))
            return cost_of(self._by_rank(packs, numbers, batch_size))

        full = packs.count // size
        chosen = min(full, _how_many(size * packs.tokens / packs.count))
        cost = total(one(n * full // chosen) for n in range(chosen)) * (full / max(1, chosen))
        return cost + one(full) if packs.count % size else cost

    def _scoring(self, workload: Workload, steps: int, step_seconds: float) -> Cost:
        """What a healthy run scores as it saves. One that ends worse also compares its checkpoints."""
        config, train = self.config, workload.train
        held_out = [packs for packs in (workload.validation, workload.validation_prompts) if packs]
        every, val_every = (
            config.save_every_n_steps or steps,
            (config.run_val_every_n_steps if held_out else None),
        )
        # Each validation is taken to be the best so far, which is saved.
        periods = [every, val_every or steps]
        saves = sum((steps - 1) // period for period in periods) - (steps - 1) // math.lcm(*periods)
        if config.guard.enabled and config.save_every_n_steps:
            saves += sum(FIRST_EARLY_SAVE <= 2**n < min(every, steps) for n in range(every.bit_length()))
        first_stage = config.on_policy.first_stage(steps)
        saves += all(first_stage % period for period in periods)
        if config.save_every_n_minutes:
            gap = min(*periods, steps)
            between = math.ceil(60 * config.save_every_n_minutes / step_seconds)
            saves += steps // gap * ((gap - 1) // between)

        cost = Cost()
        if config.guard.enabled:
            # One micro-batch on each rank for each save, and two more for the last weights.
            first = _at_most(train, config.batch_size * self.ranks)
            has_answers = not all(doc.is_prompt for doc in train.known(0))
            sampled = 0.0 if has_answers else saves + 3
            if has_answers and config.on_policy.has_own_objective:
                sampled = (saves * (1 - first_stage / steps) + 3) * config.on_policy.fraction
            for on_samples, count in ((False, saves + 3 - sampled), (True, sampled)):
                cost += self._evaluate(first, config.batch_size, on_samples) * count if count else Cost()
        times = min(saves, steps // STEPS_BETWEEN_SAMPLES)
        if times and (val_every or math.inf) > STEPS_BETWEEN_SAMPLES:
            for packs in held_out:
                sample = _at_most(packs, math.ceil(packs.count / math.ceil(packs.count / SAMPLE_PACKS)))
                cost += self._score(sample, 1) * (times + 1)  # and once more at the end
        if sum(packs.count * len(packs.known(0)) for packs in held_out) >= FEW_DOCUMENTS:
            return cost
        # Validation cannot tell which checkpoint is best, so the run asks the training data.
        size = config.batch_size * self.ranks
        per_step = size * config.gradient_accumulation_steps
        if config.guard.enabled and config.on_policy.fraction < 1:
            for _ in range(1 + (steps > 2)):
                cost += self._evaluate(_at_most(train, per_step), config.batch_size, on_samples=False)
            return cost
        earlier = min(saves, 1 if held_out else config.keep_last_n_checkpoints or saves)
        earlier = min(saves, earlier + bool(first_stage and held_out))
        sample = _at_most(train, min(steps * per_step, TRAINING_PACKS * size))
        return cost + self._score(sample, config.batch_size) * (2 + earlier)

    def _score(self, packs: Packs, batch_size: int) -> Cost:
        """On the run's own objective: the given answers, the student's samples, or both."""
        share = 1 if all(doc.is_prompt for doc in packs.known(0)) else self.config.on_policy.fraction
        terms = [False] * (share < 1) + [True] * (share > 0)
        return total(self._evaluate(packs, batch_size, on_samples) for on_samples in terms)


def _views(documents: list[Document], name: str) -> list[Document]:
    return [doc.for_teacher for doc in documents if doc.teacher_id == name]


def _at_most(packs: Packs, limit: int) -> Packs:
    count = min(packs.count, limit)
    return Packs(packs.known, packs.num_known, count, packs.tokens * count / packs.count)


def _how_many(tokens_of_each: float) -> int:
    return max(2, min(_MAX_STEPS, int(_MAX_TOKENS / tokens_of_each)))
