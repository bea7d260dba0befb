"""Strings, n-grams and encoded images."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import constant
from tilewright.ir.dtypes import FLOAT32, STRING
from tilewright.ir.graph import Tensor
from tilewright.operators import text
from tilewright.operators.elementwise import elementwise
from tilewright.operators.image_decoding import decode_image
from tilewright.operators.ngrams import Gram, count_ngrams
from tilewright.operators.sizes import require_rank, same_size
from tilewright.operators.views import reshape

handles("StringConcat")(lambda call: text.concatenate(call[0], call[1]))
handles("RegexFullMatch")(lambda call: text.full_match(call[0], call.attribute("pattern", "")))
handles("ImageDecoder")(lambda call: decode_image(call[0], call.attribute("pixel_format", "RGB")))


@handles("StringSplit")
def string_split(call: OnnxCall) -> tuple[Tensor, ...]:
    return text.split(call[0], call.attribute("delimiter", "") or None, call.attribute("maxsplit", -1))


@handles("StringNormalizer")
def string_normalizer(call: OnnxCall) -> Tensor:
    require_rank(x := call[0], "the words", 1, 2)
    if x.rank == 2:
        same_size(x.shape[0], 1, "the rows of words and the one row allowed")
    case = call.attribute("case_change_action", "NONE").lower()
    stopwords, case_sensitive = call.attribute("stopwords", []), bool(call.attribute("is_case_sensitive", 0))
    return text.normalize(x, stopwords, case_sensitive, case, call.attribute("locale", ""))


@handles("TfIdfVectorizer")
def tf_idf_vectorizer(call: OnnxCall) -> Tensor:
    require_rank(x := call[0], "the tokens", 1, 2)
    mode, columns, grams = call.attribute("mode"), call.attribute("ngram_indexes"), list(_grams(call))
    lengths = range(call.attribute("min_gram_length"), call.attribute("max_gram_length") + 1)
    if mode not in ("TF", "IDF", "TFIDF"):
        raise ModelError(f"the mode cannot be {mode!r}")
    if len(columns) != len(grams) or min(columns, default=-1) < 0:
        raise ModelError(f"ngram_indexes must give a position for each of the {len(grams)} n-grams")
    wanted = {gram: column for gram, column in zip(grams, columns, strict=True) if len(gram) in lengths}
    width, rows = max(columns) + 1, reshape(x, (1, *x.shape)[-2:])
    counts = reshape(count_ngrams(rows, wanted, width, call.attribute("max_skip_count")), (*x.shape[:-1], width))
    if mode == "IDF":
        counts = elementwise(lambda count: scalar.minimum(count, 1), counts)
    if mode == "TF" or not call.attribute("weights", None):
        return counts
    weights = np.zeros(width)
    weights[columns] = call.attribute("weights")
    return elementwise(scalar.mul, counts, constant(weights, FLOAT32))


def _grams(call: OnnxCall) -> Iterator[Gram]:
    if call[0].dtype is STRING:
        pool = call.context.strings.encode(np.array(call.attribute("pool_strings"), object)).tolist()
    elif call[0].dtype.is_integer:
        pool = call.attribute("pool_int64s")
    else:
        raise ModelError(f"the tokens must be strings or integers, but are {call[0].dtype}")
    starts = call.attribute("ngram_counts")
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=True), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % length:
            raise ModelError(f"ngram_counts {starts} does not divide a pool of {len(pool)} into n-grams")
        yield from (tuple(pool[n : n + length]) for n in range(start, end, length))
