"""One pass of the model for texts that began at different times, and each keep a cache of their own."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from nanochat.model.attention import Kernel
from nanochat.model.cache import KVCache
from nanochat.model.gpt import GPT, Linear


@torch.inference_mode()
def read(model: GPT, tokens: Sequence[Sequence[int]], caches: Sequence[KVCache]) -> Tensor:
    """Continues each one-row cache by its row of tokens: (B, T) -> (B, T, C)."""
    cache = caches[0] if len(caches) == 1 else cast(KVCache, _Caches(caches))
    with torch.compiler.set_stance("force_eager"):  # each new shape would compile again
        return model(torch.tensor(tokens, device=model.device), cache)


def lay_out_for_few_rows(model: GPT) -> None:
    """The same matrices, stored column by column. A CPU then multiplies eight rows by them in 2/3 of the time."""
    for module in model.modules():
        if isinstance(module, Linear) and module.weight.is_cpu and module.weight.dtype == torch.float32:
            module.weight.data = module.weight.data.T.contiguous().T


class _Caches:
    """Stands in for one cache. The rows share the matrix products, and attend apart, so none is padded or copied."""

    def __init__(self, caches: Sequence[KVCache]) -> None:
        self._caches = caches
        self.last_embedding = torch.cat([cast(Tensor, cache.last_embedding) for cache in caches])

    def begin(self, count: int, lengths: None = None) -> Tensor:
        return torch.cat([cache.begin(count) for cache in self._caches])

    def attend(self, layer: int, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
        rows = zip(self._caches, q.split(1), k.split(1), v.split(1), strict=True)
        return torch.cat([cache.attend(layer, kernel, query, key, value, window) for cache, query, key, value in rows])

    def extend(self, name: str, x: Tensor, start: Tensor) -> Tensor:
        rows = zip(self._caches, x.split(1), start.split(1), strict=True)
        return torch.cat([cache.extend(name, *row) for cache, *row in rows])

    def finish(self, embeddings: Tensor, lengths: None) -> None:
        for cache, row in zip(self._caches, embeddings.split(1), strict=True):
            cache.finish(row, None)
