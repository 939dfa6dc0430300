"""What a saved model makes of some tokens, to check a server by."""

from functools import cached_property


class Reference:
    """A saved model or adapter, run by transformers with no batching."""

    def __init__(self, folder):
        self.folder = folder

    @cached_property
    def model(self):
        from transformers import AutoModelForCausalLM, logging

        logging.disable_progress_bar()
        return AutoModelForCausalLM.from_pretrained(self.folder, dtype="float32").requires_grad_(False)

    def distributions(self, prompt, sampled, temperature=1.0):
        import torch

        logits = self.model(torch.tensor([prompt + sampled])).logits[0, len(prompt) - 1 : -1]
        return (logits / temperature).log_softmax(-1)

    def logprobs(self, prompt, sampled, temperature=1.0):
        return self.distributions(prompt, sampled, temperature)[range(len(sampled)), sampled].tolist()

    def logprobs_on_cache_of(self, other, prompt, sampled, temperature=1.0):
        """As `logprobs`, but the keys and values of all but the prompt's last token come from the other model."""
        import torch

        cache = other.model(torch.tensor([prompt[:-1]]), use_cache=True).past_key_values
        logits = self.model(torch.tensor([prompt[-1:] + sampled[:-1]]), past_key_values=cache).logits[0]
        return (logits / temperature).log_softmax(-1)[range(len(sampled)), sampled].tolist()
