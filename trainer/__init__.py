"""The trainer: FSDP2 over prefix trees."""

import os

# On CUDA, transformers would fetch kernels from the Hub, which fails offline, and choose those with no backward pass.
# Some releases read this as they are imported.
os.environ["USE_HUB_KERNELS"] = "0"
