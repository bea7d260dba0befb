import io
import sys

import numpy as np
import onnx
import pytest
from operator_checks import check, check_refused
from reference import parse

from tilewright.errors import ModelError, ResourceError


def strings(values):
    return np.array(values, object)


def matcher(pattern):
    model = parse("(string[n] x) => (bool[n] y) { y = RegexFullMatch(x) }", 20)
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("pattern", pattern))
    return model


def test_concat_broadcasts():
    check(
        """(string[n,1] a, string[2] b, string c) => (string[n,2] y, string z)
        { y = StringConcat(a, b) z = StringConcat(c, c) }""",
        {"a": strings([["é"], [""]]), "b": strings(["x", "yz"]), "c": strings("ab")},
        [strings([["éx", "éyz"], ["x", "yz"]]), strings("abab")],
        opset=20,
    )


def test_new_strings_compare_with_stored_ones():
    check(
        """(string[n] x) => (bool[n,k] y, int64[n] count)
        { pieces, count = StringSplit <delimiter = ","> (x)
          b = Constant <value_string = "b"> () y = Equal(pieces, b) }""",
        {"x": strings(["a,b", "b"])},
        opset=20,
    )


def test_a_row_of_stopwords_leaves_one_empty_string():
    text = '(string[1,n] x) => (string[1,m] y) { y = StringNormalizer <stopwords = ["The"]> (x) }'
    check(text, {"x": strings([["the", "THE"]])}, [strings([[""]])])


@pytest.mark.parametrize(
    ("pattern", "matching", "other"),
    [
        (r"\d+\z", "12", "١٢"),
        (r"[[:alpha:]_]+[^[:^digit:]]", "a_1", "a_b"),
        (r"\p{Lu}\pL*[\P{L}]", "Éa!", "éa!"),
        (r"\Qa.b\E(?<n>\x{e9})", "a.bé", "axbé"),
        (r"[]\W[]+", "][ ", "a"),
        (r"\p{Greek}+", "δέλτα", "delta"),
        (r"(?i)é\b\w", "Éa", "É "),
    ],
)
def test_re2_syntax(pattern, matching, other):
    check(matcher(pattern), {"x": strings([matching, other])}, [np.array([True, False])])


def test_a_match_does_not_backtrack():
    check(matcher("(a+)+b"), {"x": strings(["a" * 200, "a" * 200 + "b"])}, [np.array([False, True])])


@pytest.mark.parametrize("pattern", ["(a", r"(a)\1", "a(?=b)"])
def test_bad_patterns(pattern, capfd):
    check_refused(matcher(pattern), {"x": strings(["a"])}, ModelError, "regular expression")
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("locale", "case", "want"),
    [
        ("", "LOWER", ["i\u0131ii", "straße", "οδοσ"]),
        ("en_US", "UPPER", ["IIİI", "STRAßE", "ΟΔΟΣ"]),
        ("tr_TR.UTF-8", "LOWER", ["\u0131\u0131ii", "straße", "οδοσ"]),
        ("az", "UPPER", ["IIİİ", "STRAßE", "ΟΔΟΣ"]),
        ("C", "LOWER", ["i\u0131İi", "straße", "ΟΔΟΣ"]),
    ],
)
def test_case_follows_the_locale(locale, case, want):
    node = f'StringNormalizer<case_change_action = "{case}", locale = "{locale}">(x)'
    words = strings(["I\u0131İi", "straße", "ΟΔΟΣ"])
    check(f"(string[n] x) => (string[m] y) {{ y = {node} }}", {"x": words}, [strings(want)])


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_ngrams_of_strings(mode):
    check(
        f"""(string[n,m] x) => (float[n,5] y) {{ y = TfIdfVectorizer <mode = "{mode}", min_gram_length = 1,
        max_gram_length = 3, max_skip_count = 2, ngram_counts = [0, 2, 6], ngram_indexes = [0, 1, 2, 3, 4],
        pool_strings = ["b", "a", "a", "b", "b", "b", "a", "b", "a"], weights = [1.0, 2.0, 3.0, 4.0, 5.0]> (x) }}""",
        {"x": strings([list("abbcaba"), list("cccccca")])},
    )


def test_ngram_weights_follow_the_pool():
    text = """(int32[n] x) => (float[3] y) { y = TfIdfVectorizer <mode = "TFIDF", min_gram_length = 1,
        max_gram_length = 1, max_skip_count = 0, ngram_counts = [0], ngram_indexes = [2, 0],
        pool_int64s = [7, -8], weights = [0.5, 3.0]> (x) }"""
    check(text, {"x": np.int32([7, -8, 7, 1])}, [np.float32([3, 0, 1])])
    check(text, {"x": np.int32([])}, [np.float32([0, 0, 0])])


DECODER = "(uint8[n] x) => (uint8[h,w,3] y) { y = ImageDecoder(x) }"


def test_images_of_other_modes_and_damaged_ones():
    file, gray = io.BytesIO(), np.uint8([[1, 2, 3], [4, 5, 6]])
    pytest.importorskip("PIL.Image").fromarray(gray).save(file, "PNG")
    data = np.frombuffer(file.getvalue(), np.uint8)
    check(DECODER, {"x": data}, [np.stack([gray] * 3, -1)], opset=20)
    check(DECODER, {"x": data[:40]}, [np.zeros((0, 0, 3), np.uint8)], opset=20)


def test_missing_pillow_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    check_refused(DECODER, {"x": np.uint8([1])}, ResourceError, r"tilewright\[images\]", opset=20)
