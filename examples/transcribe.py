"""Transcribes a WAV file with Whisper, and prints how many tokens it generates a second.

    pip install ".[torch]" transformers scipy && python examples/transcribe.py [--model NAME] [--language en] FILE.wav

The encoder runs once for each 30 seconds of sound, and gives the keys and values that the decoder attends to. The
decoder's own cache is state.
"""

import argparse
import sys
import time

import numpy as np
import scipy.io.wavfile
import scipy.signal
import torch
from transformers import DynamicCache, EncoderDecoderCache, TextStreamer, WhisperProcessor
from transformers import WhisperForConditionalGeneration as Whisper

import tilewright as tw


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.model

    def forward(self, features):
        hidden = self.model.encoder(features).last_hidden_state

        def heads(attention, projection):
            return projection(hidden).unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)

        attentions = [layer.encoder_attn for layer in self.model.decoder.layers]
        return {"sound": [(heads(one, one.k_proj), heads(one, one.v_proj)) for one in attentions]}


class Decoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, sound, past):
        own = DynamicCache(past)
        cache = EncoderDecoderCache(own, DynamicCache(sound))
        unused = torch.zeros(1, 1, self.model.config.d_model)  # since the cache has the sound already
        hidden = self.model.model.decoder(ids, encoder_hidden_states=unused, past_key_values=cache).last_hidden_state
        present = [(layer.keys, layer.values) for layer in own.layers]
        return {"logits": self.model.proj_out(hidden[0, -1]), "present": present}


def compiled(model):
    """Returns the encoder and the decoder."""
    features = torch.zeros(1, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    with torch.no_grad():
        sound = [(keys.contiguous(), values.contiguous()) for keys, values in Encoder(model)(features)["sound"]]
    past = [(keys[:, :, :5].clone(), values[:, :, :5].clone()) for keys, values in sound]
    dynamic = torch.export.Dim.DYNAMIC
    sizes = {"ids": {1: dynamic}, "sound": [(None, None) for _ in sound], "past": [({2: dynamic},) * 2 for _ in past]}
    decoder = tw.from_torch(Decoder(model), (torch.zeros((1, 3), dtype=torch.int64), sound, past), dynamic_shapes=sizes)
    return tw.compile(tw.from_torch(Encoder(model), (features,))), tw.compile(decoder, state={"past*": "present*"})


def transcribe(encoder, decoder, features, prompt, stop, most):
    """Yields the likeliest token again and again."""
    sound, state, ids = encoder(features), decoder.new_state(), prompt
    for _ in range(most - len(prompt)):
        token = int(decoder(np.int64([ids]), *sound, state=state).argmax())
        if token == stop:
            return
        yield token
        ids = [token]


def read_sound(path, rate):
    its_rate, samples = scipy.io.wavfile.read(path)
    mono = samples.reshape(len(samples), -1).mean(axis=1)
    mono -= mono.mean()
    return scipy.signal.resample_poly(mono / max(abs(mono).max(), 1e-9), rate, its_rate)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--language", default="en")
    options = parser.parse_args()

    processor = WhisperProcessor.from_pretrained(options.model)
    tokenizer, extractor = processor.tokenizer, processor.feature_extractor
    samples = read_sound(options.file, extractor.sampling_rate)
    model = Whisper.from_pretrained(options.model, dtype=torch.float32).eval()
    encoder, decoder = compiled(model)
    tokenizer.set_prefix_tokens(options.language, "transcribe", predict_timestamps=False)
    prompt, stop, most = tokenizer.prefix_tokens, tokenizer.eos_token_id, model.config.max_target_positions

    for start in range(0, len(samples), extractor.n_samples):
        part = samples[start : start + extractor.n_samples]
        features = extractor(part, sampling_rate=extractor.sampling_rate, return_tensors="np").input_features
        streamer, times = TextStreamer(tokenizer, skip_special_tokens=True), []
        for token in transcribe(encoder, decoder, features, prompt, stop, most):
            streamer.put(np.array([token]))
            times.append(time.perf_counter())
        streamer.end()
        if len(times) > 1:
            print(f"[{(len(times) - 1) / (times[-1] - times[0]):.0f} tokens a second]", file=sys.stderr)


if __name__ == "__main__":
    main()
