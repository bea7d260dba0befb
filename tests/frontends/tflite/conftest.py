import pytest


@pytest.fixture
def models():
    """Imported late, so that collecting the tests does not start TensorFlow."""
    import tflite_models

    return tflite_models


@pytest.fixture
def net(models):
    return models.Net()


@pytest.fixture(params=["interpreted", pytest.param("compiled", marks=pytest.mark.long)])
def check(request, models, tmp_path):
    """Compares each output of a model with TFLite's, over some calls. After the first, the inputs are shuffled."""

    def compare(net, calls=1, tolerance=2e-5, kernels="reference"):
        first = list(net.feeds.values())
        feeds = [
            first,
            *([net.rng.permutation(array.ravel()).reshape(array.shape) for array in first] for _ in range(calls - 1)),
        ]
        theirs = models.reference_results(net.content(), feeds, kernels)
        ours = getattr(models, f"{request.param}_results")(net.save(tmp_path), feeds)
        faults = [
            f"call {call}, output {n}, {net.graph.tensors[position].name}: {fault}"
            for call in range(calls)
            for n, (position, got, want) in enumerate(zip(net.graph.outputs, ours[call], theirs[call], strict=True))
            if (fault := models.difference(got, want, net.steps[position], tolerance))
        ]
        assert not faults, "\n".join(faults)

    return compare
