"""Stored files depend on fixed tables, and not on the names in the code."""

import dataclasses
import json
import sys

import pytest
import xxhash
from paths import TESTS
from reference import parse

import tilewright as tw
from tilewright.runtime.saved_fields import STORED_CLASSES

SAMPLES = TESTS / "samples"


@pytest.mark.parametrize("stored", STORED_CLASSES.values(), ids=STORED_CLASSES)
def test_every_attribute_is_stored(stored):
    assert sorted(stored.attributes.values()) == sorted(field.name for field in dataclasses.fields(stored.kind))


def edited_sample(folder, old, new):
    assert len(old) == len(new)
    body = (SAMPLES / "model-v1.twm").read_bytes()[:-16]
    assert old in body
    body = body.replace(old, new)
    (path := folder / "edited.twm").write_bytes(body + xxhash.xxh3_128_digest(body))
    return path


def test_loading_imports_no_module_that_the_file_names(tmp_path):
    path = edited_sample(tmp_path, b'"tilewright.ops.text"', b'"wsgiref.handlers"   ')
    assert tw.load(path).inputs and "wsgiref.handlers" not in sys.modules


def test_a_function_outside_the_table_is_refused(tmp_path):
    with pytest.raises(tw.ModelError, match="names 'print', which is no part of the format"):
        tw.load(edited_sample(tmp_path, b'"_split"', b'"_print"'))


@pytest.mark.parametrize(("text", "keys"), json.loads((SAMPLES / "kernel-keys.json").read_text()).items())
def test_a_kernel_keeps_the_key_that_records_of_version_1_have(text, keys):
    assert sorted(task._key for task in tw.tasks(parse(text), target="haswell", threads=2)) == keys
