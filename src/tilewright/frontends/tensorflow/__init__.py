"""Translates SavedModels, frozen graphs and Keras models into calls of the operator library.

TensorFlow opens the file (`loaders`, `keras_models`), and `reader` turns its GraphDef into plain nodes (`dataflow`).
`cutting` takes those between the chosen inputs and outputs, and `pruning` keeps what the outputs need. TensorFlow has
no part in the rest: `importer` passes each node to its handler in `operators/`.
"""
