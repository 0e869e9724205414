"""A platform on which vLLM's own CPU worker runs real models with no compiled code."""

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


def find():
    return f"{__name__}.Platform"


class Platform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # On x86, vLLM insists on Triton.

    def is_sleep_mode_available(self):
        return True

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.compilation_config.custom_ops = ["none"]  # Each has a form in PyTorch too.
        parallel = vllm_config.parallel_config
        executor = parallel.distributed_executor_backend
        parallel.worker_cls = "tests.adapter.vllm_kernels.Worker"
        super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend = executor  # One process fewer to start.
