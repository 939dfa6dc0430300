"""vLLM's CPU worker, for `--worker-cls`, with the step that its reload lacks in 0.32 and has in 0.35.

On a CPU, the output head multiplies by a packed copy of its weight. A head that is tied to the embeddings has no entry
in a checkpoint, so a reload passes it over, and it would keep its first weights. vLLM loads a copy of this file.
"""

from typing import Any

from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):  # type: ignore[misc]
    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        super().reload_weights(*args, **kwargs)
        for module in self.get_model().modules():
            if isinstance(module, ParallelLMHead):
                module.quant_method.process_weights_after_loading(module)
