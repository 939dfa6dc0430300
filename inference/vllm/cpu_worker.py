"""vLLM's CPU worker, for `--worker-cls`, with the steps that its reload lacks in 0.32.

On a CPU, the output head and the experts multiply by packed weights. A head that is tied to the embeddings has no entry
in a checkpoint, so a reload passes it over, and it would keep its first weights. The experts' new weights would be read
as if they were packed. vLLM loads a copy of this file.
"""

from typing import Any

from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):  # type: ignore[misc]
    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        super().reload_weights(*args, **kwargs)
        for module in self.get_model().modules():
            if isinstance(module, ParallelLMHead):
                module.quant_method.process_weights_after_loading(module)
            elif isinstance(module, RoutedExperts):
                module.quant_method.moe_kernel.fused_experts.process_weights_after_loading(module)
