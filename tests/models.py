import torch

from nanochat.model.gpt import GPT, ModelConfig


def lively_model(vocab_size=320):
    """Window 128, context 256, and no weight at zero, so that every path shows in the output."""
    torch.manual_seed(0)
    model = GPT(ModelConfig(3, 32, 4, 2, 256, vocab_size, "SSL"))
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3) if parameter.ndim else parameter.data.fill_(0.7)
    return model
