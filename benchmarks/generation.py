"""Times text generation beside ONNX Runtime GenAI and llama.cpp, or compares the perplexity of their models.

    python benchmarks/generation.py [--threads N] [--rounds R] [--perplexity]

Each engine has a process of its own, and they take turns. Rates are in tokens a second, and a ratio is tilewright's
over the faster peer's. llama.cpp takes part if `llama-cpp-python` is installed. The text is Python's own help.
"""

import argparse
import importlib.util
import statistics
import time
from pydoc_data.topics import topics

import decoders
import numpy as np
from memory import peak_megabytes
from scipy.special import log_softmax
from tokenizers import Tokenizer
from workers import Worker

PROMPT_TOKENS, LONG_CONTEXT, NEW_TOKENS = 128, 1024, 32
PASSAGES, PASSAGE_TOKENS = 16, 256  # for perplexity
TIME_LIMIT_SECONDS = 600
SPINNING_SECONDS = 0.2  # after which an engine's threads have gone to sleep

engine = None  # of this worker


def start(kind_of_engine, *arguments):
    global engine
    engine = kind_of_engine(*arguments)


def rate(ids, at_once):
    begun = time.perf_counter()
    for first in range(0, len(ids), at_once):
        engine.feed(ids[first : first + at_once])
    return len(ids) / (time.perf_counter() - begun)


def rates(ids):
    engine.restart()
    prompt = rate(ids[:PROMPT_TOKENS], at_once=PROMPT_TOKENS)
    early = rate(ids[PROMPT_TOKENS:][:NEW_TOKENS], at_once=1)
    engine.restart()
    engine.feed(ids[:LONG_CONTEXT])
    late = rate(ids[LONG_CONTEXT:][:NEW_TOKENS], at_once=1)
    time.sleep(SPINNING_SECONDS)
    return prompt, early, late


def bytes_per_token(context):
    engine.restart()
    engine.feed(context)
    return engine.bytes_per_token()


def perplexity(passages):
    losses = []
    for ids in passages:
        engine.restart()
        losses += [-log_softmax(engine.feed(ids[n - 1 : n]))[ids[n]] for n in range(1, len(ids))]
    return np.exp(np.mean(losses, dtype=np.float64))


class Runner(Worker):
    def __init__(self, kind_of_engine, *arguments):
        super().__init__(kind_of_engine.__name__)
        self(start, kind_of_engine, *arguments)

    def __call__(self, function, *arguments):
        return self.call(time.monotonic() + TIME_LIMIT_SECONDS, function, *arguments)


def race(kind, peers, ids, options):
    """Returns the three ratios."""
    runners = {one.__name__: Runner(one, kind, options.threads) for one in (*peers, decoders.Tilewright)}
    rounds = [[run(rates, ids) for run in runners.values()] for _ in range(options.rounds)]
    *theirs, ours = medians = np.median(rounds, axis=0)
    for (name, run), figures in zip(runners.items(), medians, strict=True):
        print(f"{kind:4}{name:11}", *(f"{x:9.0f}" for x in figures), f"  peak {run(peak_megabytes)} MB")
    ratios = ours / np.max(theirs, axis=0)
    print(f"{kind:4}{'ratio':11}", *(f"{x:9.2f}" for x in ratios))
    sizes = [runners["Tilewright"](bytes_per_token, ids[:length]) for length in (PROMPT_TOKENS, LONG_CONTEXT)]
    print(f"{kind:4}{'GB/s':21}", *(f"{x:9.1f}" for x in ours[1:] * sizes / 1e9), flush=True)
    for run in runners.values():
        run.kill()
    return list(ratios)


def compare_perplexity(peers, ids, threads):
    starts = np.linspace(0, len(ids) - PASSAGE_TOKENS, PASSAGES, dtype=int)
    passages = [ids[first : first + PASSAGE_TOKENS] for first in starts]
    cases = [(decoders.Tilewright, "f32"), *((one, "q4") for one in peers), (decoders.Tilewright, "q4")]
    for kind_of_engine, kind, *precision in [*cases, (decoders.Tilewright, "f32", "int4")]:
        run = Runner(kind_of_engine, kind, threads, *precision)
        print(f"{run(perplexity, passages):7.3f}", kind_of_engine.__name__, kind, *precision, flush=True)
        run.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--perplexity", action="store_true")
    options = parser.parse_args()

    peers = [decoders.GenAI, *([decoders.LlamaCpp] if importlib.util.find_spec("llama_cpp") else [])]
    for kind in decoders.BUILDER_PRECISIONS:  # here, so that no engine's memory counts the writing of its file
        decoders.onnx_folder(kind)
        decoders.gguf_file(kind)
    ids = Tokenizer.from_file(str(decoders.checkpoint() / "tokenizer.json")).encode("\n".join(topics.values())).ids
    if options.perplexity:
        compare_perplexity(peers, ids, options.threads)
        return
    print(" " * 15, *(f"{title:>9}" for title in ("prompt", f"at {PROMPT_TOKENS}", f"at {LONG_CONTEXT}")))
    ids = ids[: LONG_CONTEXT + NEW_TOKENS]
    ratios = [ratio for kind in decoders.BUILDER_PRECISIONS for ratio in race(kind, peers, ids, options)]
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, at least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
