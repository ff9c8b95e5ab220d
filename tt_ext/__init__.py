"""Knowledge distillation for torchtune. docs/api.md lists the public names."""

import logging


def _hide(logger: str, text: str) -> None:
    logging.getLogger(logger).addFilter(lambda record: text not in record.getMessage())


# `tune` logs these two in every healthy run, before it imports a recipe. So tt_ext.pth imports this file first.
# Every torchao that torchtune can use has C++ extensions for an older torch. tt_ext calls none of them.
_hide("torchao", "Skipping import of cpp extensions due to incompatible torch version")
# torchrun announces its default of one thread for each rank.
_hide("torch.distributed.run", "Setting OMP_NUM_THREADS environment variable for each process")

# Compiling for the CPU imports this module, which expects a GPU wherever the CUDA toolkit is installed.
_hide("torch.utils.cpp_extension", "No CUDA runtime is found, using CUDA_HOME")
