"""Translates a TFLite flatbuffer into calls of the operator library, with the arithmetic of TFLite's reference kernels.

`reader.py` turns the file into the plain classes of `model.py`. `program.py` picks the inputs and outputs, and
`translator.py` calls a handler in `operators/` for each operator between them.
"""
