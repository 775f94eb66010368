"""The fast paths, and the checks that admit them. Start at `choice.py`.

A fused kernel is one module here, with two functions. `definition` says in plain PyTorch what the kernel computes,
and `fused` computes it. Each takes the model's module, then its method's arguments.

To add one, mark the method `@fusable`, write a module as `embedding.py` does, and add a line to `FUSIONS` in
`choice.py`. `product.py` has the parts for a kernel that finishes a product's tiles. Without a GPU, Triton's
interpreter runs the kernels, and `benchmarks/kernel_resources.py` compiles them and shows their registers and spills:

    TRITON_INTERPRET=1 nanochat train --preset main --device cpu --num-iterations 2 --total-batch-size 256
"""
