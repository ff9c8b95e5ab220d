"""Knowledge distillation for torchtune. docs/api.md lists the public names."""

import logging

# On import, every torchao that torchtune can use says that its C++ extensions were built for an older torch.
# tt_ext calls none of them. `tune` imports torchao before any recipe, so tt_ext.pth imports this file first.
logging.getLogger("torchao").addFilter(
    lambda record: not record.getMessage().startswith("Skipping import of cpp extensions due to incompatible")
)
