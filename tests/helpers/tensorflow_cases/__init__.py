"""Uses of TensorFlow's operators, in families. A family takes the `tensorflow` module, and yields cases."""

from tensorflow_cases import control, images, indexing, layers, numbers, shapes

FAMILIES = {
    family.__name__: family
    for module in (numbers, shapes, indexing, layers, images, control)
    for family in module.FAMILIES
}
