import torch

from nanochat.model.fusable import set_stand_in
from nanochat.model.gpt import GPT, ModelConfig
from nanochat.model.kernels.choice import FUSIONS, load_fused


def lively_model(vocab_size=320):
    """Window 128, context 256, and no weight at zero, so that every path shows in the output."""
    torch.manual_seed(0)
    model = GPT(ModelConfig(3, 32, 4, 2, 256, vocab_size, "SSL"))
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3) if parameter.ndim else parameter.data.fill_(0.7)
    return model


def fuse_everything(model):
    """With no questions asked."""
    for name, (owner, method) in FUSIONS.items():
        for module in model.modules():
            if type(module).__name__ == owner:
                set_stand_in(module, method, load_fused(name, False))
    return model
