"""The server's tokens a second for one client and for eight, with random weights. It takes `train`'s flags.

python benchmarks/serving.py --depth 12 --device cpu
"""

import os
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import requests
import torch
import uvicorn

from nanochat.chat.engine import Engine
from nanochat.chat.middleware import AccessControl
from nanochat.chat.server import make_app
from nanochat.cli.flags import parse_settings
from nanochat.config import Sampling
from nanochat.device.runtime import choose_runtime, configure_torch
from nanochat.model.attention import sdpa
from nanochat.model.gpt import GPT
from nanochat.plan import model_config
from nanochat.text.tokenizer import SPECIAL_TOKENS, Tokenizer

CLIENTS, TOKENS = 8, 96


def random_engine() -> Engine:
    """A new model's branches start at zero, and would then not affect the replies."""
    experiment, execution = parse_settings(sys.argv[1:])
    configure_torch(runtime := choose_runtime(execution, 0))
    torch.manual_seed(0)
    model = GPT(model_config(experiment)).place(runtime.device, runtime.dtype, sdpa).for_inference()
    for weight in model.parameters():
        if weight.ndim == 2 and weight.abs().max() < 0.01:
            weight.normal_(0, weight.size(1) ** -0.5)
    words = [b" %d" % number for number in range(model.config.vocab_size - 256 - len(SPECIAL_TOKENS))]
    return Engine("random", model, Tokenizer([bytes([byte]) for byte in range(256)] + words), False)


def main() -> None:
    engine, listener = random_engine(), socket.create_server(("127.0.0.1", 0))
    app = AccessControl(make_app(engine, Sampling(temperature=0, max_tokens=TOKENS), lambda: False), None, [], CLIENTS)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off"))
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/completions"
    prompts = [torch.randint(256, (8 + 2 * client,)).tolist() for client in range(CLIENTS)]

    def measure(clients: int) -> tuple[list[str], float, float]:
        began, cpu_before = time.perf_counter(), time.process_time()
        with ThreadPoolExecutor(clients) as pool:
            answers = list(pool.map(lambda prompt: requests.post(url, json={"prompt": prompt}).json(), prompts))
        tokens = sum(answer["usage"]["completion_tokens"] for answer in answers)
        speed, cpu_speed = tokens / (time.perf_counter() - began), tokens / (time.process_time() - cpu_before)
        print(
            f"{clients} at a time: {speed:6.1f} tokens/s, {cpu_speed:6.1f} a CPU second, load {os.getloadavg()[0]:.1f}"
        )
        return [answer["choices"][0]["text"] for answer in answers], speed, cpu_speed

    requests.post(url, json={"prompt": prompts[0], "max_tokens": 2}).raise_for_status()
    print(f"{engine.model.device}, {engine.model.dtype}, {torch.get_num_threads()} thread(s), {TOKENS} tokens a reply")
    (alone, speed, cpu_speed), (together, shared_speed, shared_cpu_speed) = measure(1), measure(CLIENTS)
    same = sum(one == other for one, other in zip(alone, together, strict=True))
    print(f"{shared_speed / speed:.2f} times as fast ({shared_cpu_speed / cpu_speed:.2f} by CPU time)")
    print(f"{same} of {CLIENTS} replies are what they were alone, and {len(set(alone))} differ from each other")


if __name__ == "__main__":
    main()
