"""What a context should compute, by stock transformers with a 4-D mask, and by peft."""

from dataclasses import dataclass, replace

import peft
import torch
from transformers import AutoModelForCausalLM


def stock_model(folder, adapter=None):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(folder, **options)
    if adapter is not None:
        peft.PeftModel.from_pretrained(model, adapter)  # which changes its layers in place
    return model.eval()


def save_adapter(base, folder, seed=0, size=0.1, **config):
    """A LoRA adapter with random matrices, saved by peft."""
    torch.manual_seed(seed)
    config = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | config
    model = peft.get_peft_model(stock_model(base), peft.LoraConfig(**config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.normal_(std=size)
    model.save_pretrained(folder)
    return folder


@dataclass(frozen=True)
class Script:
    """Each input, which is a token or an embedding, and what was hidden when it came."""

    inputs: tuple = ()
    unseen: tuple = ()
    hidden: frozenset = frozenset()
    dropped: frozenset = frozenset()

    def __len__(self):
        return len(self.inputs)

    def appended(self, inputs):
        unseen = self.unseen + (self.hidden,) * len(inputs)
        return replace(self, inputs=(*self.inputs, *inputs), unseen=unseen)

    def truncated(self, length):
        kept = frozenset(range(length))
        inputs, unseen = self.inputs[:length], self.unseen[:length]
        return Script(inputs, unseen, self.hidden & kept, self.dropped & kept)

    def masked(self, hide=(), show=(), drop=False):
        dropped = self.dropped | set(hide if drop else ())
        return replace(self, hidden=self.hidden - set(show) | set(hide), dropped=dropped)

    @torch.inference_mode()
    def run(self, model):
        """The log probabilities and the hidden state after each input."""
        embed = model.get_input_embeddings()
        rows = [embed(torch.tensor(x)) if type(x) is int else torch.tensor(x) for x in self.inputs]
        sees = torch.ones(len(self), len(self), dtype=torch.bool).tril()
        for row, unseen in zip(sees, self.unseen, strict=True):
            row[list(unseen)] = False
        mask = _additive(sees)
        if "sliding_attention" in getattr(model.config, "layer_types", ()):
            near = _additive(sees.triu(1 - model.config.sliding_window))
            mask = {"full_attention": mask, "sliding_attention": near}
        output = model(
            inputs_embeds=torch.stack(rows)[None],
            position_ids=torch.arange(len(self))[None],
            attention_mask=mask,
            output_hidden_states=True,
        )
        return output.logits[0].log_softmax(-1), output.hidden_states[-1][0]


def _additive(sees):
    return torch.where(sees, 0, torch.finfo(torch.float32).min)[None, None]
