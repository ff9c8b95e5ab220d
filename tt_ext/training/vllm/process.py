"""For `on_policy.engine=vllm`: a `vllm serve` of this rank's own, on its GPU.

It is a child process, so its crash is not the run's, and it may be of another environment, with another torch.
"""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from tt_ext.errors import UserError
from tt_ext.models.interface import CausalLM
from tt_ext.runtime import sharding
from tt_ext.runtime.files import cache_root
from tt_ext.runtime.world import World
from tt_ext.teacher.served.endpoint import Rejected
from tt_ext.training.vllm.launch import Launch

# With torchrun's variables, vLLM would wait for the run's own store. The others would undo ours.
_NOT_INHERITED = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+"
    r"|PYTORCH_(CUDA_)?ALLOC_CONF|VLLM_(API_KEY|PORT)"
)
_PRIVATE = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_DEFAULTS = {"VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_STARTS = 2  # Servers that start together can race for a port.
_STOP_SECONDS = 10
_LONGEST_SOCKET_PATH = 107  # in bytes, on Linux
_GRADIENT_BYTES, _OPTIMIZER_BYTES = 4, 8  # for each trained value
_SPARE_SHARE, _LEAST_SPARE_BYTES = 0.05, 2 * 2**30  # for vLLM's CUDA context, and for loading new weights


class VllmProcess:
    def __init__(
        self, program: str, launch: Launch, batch_size: int, student: CausalLM, world: World, log: Path
    ) -> None:
        self.program, self.launch, self.batch_size = program, launch, batch_size
        self.student, self.world, self.log = student, world, log
        # Whoever reaches the server can replace its weights, so it listens in a folder that only this user can open.
        self._folder = Path(tempfile.mkdtemp(prefix="tt_ext_vllm_"))
        self.socket = self._folder / "socket"
        if len(os.fsencode(self.socket)) > _LONGEST_SOCKET_PATH:
            self._folder.rmdir()
            raise UserError(
                f"{self._folder.parent} is too long a path for vLLM's socket. Set TMPDIR to a shorter one."
            )
        self.has_answered = False  # since its last start. The caller sets it.
        self._processes: tuple[subprocess.Popen[bytes], subprocess.Popen[bytes]] | None = None
        self._failed_starts, self._has_trained = 0, False

    @property
    def can_sleep(self) -> bool:
        return self.world.device.type == "cuda"

    def keep_running(self) -> None:
        """Starts the server unless it runs, and does not wait for it."""
        if self._processes is not None:
            if self._processes[0].poll() is None:
                return
            self._failed_starts = 0 if self.has_answered else self._failed_starts + 1
            self.stop()
        if self._failed_starts >= _STARTS:
            raise Rejected(
                f"does not start. {self.log} ends:\n{self._end_of_log()}\nCheck on_policy.vllm_args"
            )
        self._start()

    def stop(self) -> None:
        if self._processes is None:
            return
        (server, killer), self._processes = self._processes, None
        self._has_trained |= self.has_answered
        self.has_answered = False
        server.send_signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            server.wait(_STOP_SECONDS)
        os.killpg(server.pid, signal.SIGKILL)  # The group lasts as long as `killer` has not been waited for.
        killer.communicate()
        server.wait()
        self.socket.unlink(missing_ok=True)

    def close(self) -> None:
        self.stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self) -> None:
        command = [self.program, *self.launch.arguments, "--uds", str(self.socket)]
        command += ["--max-num-seqs", str(self.batch_size), "--disable-uvicorn-access-log"]
        if self.world.device.type == "cuda":
            command += ["--enable-sleep-mode", "--gpu-memory-utilization", f"{self._memory_share():.3f}"]
        try:
            with self.log.open("ab") as log:
                server = subprocess.Popen(
                    [*command, *self.launch.further_arguments],
                    env=self._environment(),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    process_group=0,
                )
        except OSError as error:
            raise Rejected(f"does not start ({error}). Check on_policy.vllm_path") from None
        # The pipe closes however this process ends, even by SIGKILL, so no server is left to hold the GPU.
        killer = subprocess.Popen(
            ["/bin/sh", "-c", "read line; kill -KILL 0"], stdin=subprocess.PIPE, process_group=server.pid
        )
        self._processes = server, killer

    def _environment(self) -> dict[str, str]:
        inherited = {name: x for name, x in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
        # Servers that compile at the same time must not share a cache.
        cache = cache_root() / "vllm" / os.environ.get("LOCAL_RANK", "0")
        variables = (
            _DEFAULTS | {"VLLM_CACHE_ROOT": str(cache)} | inherited | _PRIVATE | self.launch.environment
        )
        variables["PATH"] = os.pathsep.join([str(Path(self.program).parent), *os.get_exec_path()])
        if (device := self.world.device).type == "cuda":
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            variables["CUDA_VISIBLE_DEVICES"] = (
                visible.split(",")[device.index] if visible else str(device.index)
            )
        return variables

    def _memory_share(self) -> float:
        """Of the GPU: what will be free between steps. The guard also samples while there are gradients."""
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.world.device)
        shards = map(sharding.local, self.student.trainable().values())
        values = sum(shard.numel() for shard in shards if shard.is_cuda)
        to_come = values * (_GRADIENT_BYTES + (0 if self._has_trained else _OPTIMIZER_BYTES))
        usable = free - to_come - max(_LEAST_SPARE_BYTES, _SPARE_SHARE * total)
        if usable <= (needed := self.student.spec.num_params * self.launch.dtype.itemsize):
            raise Rejected(
                f"does not fit: {max(0, usable) / 2**30:.1f} GiB are free beside the run, and its copy of the student "
                f"takes {needed / 2**30:.1f}. Set frozen_weights=shard, or give it other GPUs with on_policy.url"
            )
        return usable / total

    def _end_of_log(self) -> str:
        """The lines that name errors, since the engine's own comes long before the server's last traceback."""
        lines = self.log.read_text(errors="replace").splitlines()[-400:]
        errors = [line for line in lines if re.search(r"(Error|Exception|error):", line)]
        return "\n".join(f"  {line[:400]}" for line in (errors or lines)[-4:])
