"""Chats with a language model from the Hugging Face hub, and prints how many tokens it generates a second.

    pip install ".[torch]" transformers && python examples/chat.py [--model NAME] [--precision int4] [QUESTION]

The module is traced with its cache as inputs and outputs, which `state=` then keeps between calls. The prompt and each
new token go through the same compiled code.
"""

import argparse
import sys
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, TextStreamer

import tilewright as tw


class Step(torch.nn.Module):
    """From some tokens and the cache before them, to the logits of the next token and the cache after them."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, past):
        cache = DynamicCache(past)
        logits = self.model(ids, cache=cache, logits_to_keep=1).logits
        return {"logits": logits[0, -1], "present": [(layer.keys, layer.values) for layer in cache.layers]}


def compiled(model, precision="f32"):
    ids = torch.zeros((1, 3), dtype=torch.int64)
    cache = DynamicCache()
    with torch.no_grad():
        model(torch.cat([ids, ids], dim=1), cache=cache)
    past = [(layer.keys, layer.values) for layer in cache.layers]
    dynamic = torch.export.Dim.DYNAMIC
    sizes = {"ids": {1: dynamic}, "past": [({2: dynamic}, {2: dynamic}) for _ in past]}
    graph = tw.from_torch(Step(model), (ids, past), dynamic_shapes=sizes)
    return tw.compile(graph, state={"past*": "present*"}, precision=precision)


def generate(step, state, prompt, stops, most):
    """Yields the likeliest token again and again. The last one has not been fed to the state."""
    ids = prompt
    for _ in range(most):
        token = int(step(np.int64([ids]), state=state).argmax())
        if token in stops:
            return
        yield token
        ids = [token]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", help="by default, each line of the standard input is one")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="f32", choices=["f32", "bf16", "int8", "int4"])
    parser.add_argument("--tokens", type=int, default=256, help="the most in an answer")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    stops = {tokenizer.eos_token_id, *np.ravel(model.generation_config.eos_token_id)}
    step = compiled(model, options.precision)
    del model
    print("Ready.", file=sys.stderr)

    state, messages, fed = step.new_state(), [], []
    for question in [options.question] if options.question else sys.stdin:
        messages.append({"role": "user", "content": question.strip()})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        if ids[: len(fed)] != fed:  # the template has rewritten the earlier turns
            state.reset()
            fed = []
        streamer, answer, times = TextStreamer(tokenizer), [], []
        for token in generate(step, state, ids[len(fed) :], stops, options.tokens):
            streamer.put(np.array([token]))
            answer.append(token)
            times.append(time.perf_counter())
        streamer.end()
        fed = (ids + answer)[: state[state.keys()[0]].shape[2]]
        messages.append({"role": "assistant", "content": tokenizer.decode(answer)})
        if len(times) > 1:
            print(f"[{(len(times) - 1) / (times[-1] - times[0]):.0f} tokens a second]", file=sys.stderr)


if __name__ == "__main__":
    main()
