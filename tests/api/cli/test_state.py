import numpy as np

import tilewright as tw

TOTAL = "(float[2] past, float[2] x) => (float[2] y, float[2] present) { present = Add(past, x)  y = Neg(present) }"


def test_a_saved_model_keeps_the_state_that_was_named(cli, save_model):
    save_model(TOTAL)
    cli("compile", "m.onnx", "-o", "m.twm", "--state", "past=present")
    model, x = tw.load("m.twm"), np.float32([1, 2])
    state = model.new_state()
    assert [model(x, state=state).tolist() for _ in range(2)] == [[-1, -2], [-2, -4]]

    np.save("x.npy", x)
    cli("run", "m.twm", "--input", "x.npy", "--output", "y.npz")
    assert np.load("y.npz")["y"].tolist() == [-1, -2]
