"""The fast paths, and the checks that admit them. Start at `choice.py`.

A fused kernel is one module here, with two functions. `definition` says in plain PyTorch what the kernel computes,
and `fused` computes it. Each takes the model's module, then its method's arguments.
"""
