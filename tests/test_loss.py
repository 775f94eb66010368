import pytest
import torch
import torch.nn.functional as F

from nanochat.model import loss


@pytest.mark.parametrize("vocab_size", [64, 50])
@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_the_chunked_loss_is_the_cross_entropy_of_the_capped_logits(monkeypatch, vocab_size, scale):
    monkeypatch.setattr(loss, "MIN_CHUNK_ROWS", 16)
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 1)
    torch.manual_seed(0)
    hidden, head = torch.randn(40, 8, requires_grad=True), (scale * torch.randn(64, 8)).requires_grad_()
    targets = torch.randint(vocab_size, (40,)).masked_fill(torch.rand(40) < 0.3, loss.IGNORE)
    logits = loss.capped_logits(hidden, head, vocab_size)
    expected = F.cross_entropy(logits, targets, ignore_index=loss.IGNORE, reduction="none")
    chunked = loss.HeadLoss(vocab_size)
    torch.testing.assert_close(chunked.each(hidden, head, targets), expected, atol=1e-4, rtol=1e-4)
    grads = [torch.autograd.grad(x / 7, (hidden, head)) for x in (chunked.total(hidden, head, targets), expected.sum())]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)
