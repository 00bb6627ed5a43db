"""Small language models of Hugging Face's, whose padding may come first."""

import transformers
from torch import nn


class Masked(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        own = {"labels": ids} if self.model.config.is_encoder_decoder else {}
        return self.model(ids, attention_mask=ids > 1, use_cache=False, **own).logits


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=6, **sizes, **heads)
    return Masked(transformers.LlamaForCausalLM(config))


def t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=6, decoder_start_token_id=0, **sizes)
    return Masked(transformers.T5ForConditionalGeneration(config))


def bert():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.BertConfig(vocab_size=6, num_attention_heads=4, **sizes)
    return Masked(transformers.BertForSequenceClassification(config))
