def test_a_seed_repeats_a_run_and_stays_with_a_saved_model(cli, save_model):
    save_model("() => (float[4] y) { y = RandomUniform<shape=[4]>() }")
    cli("compile", "m.onnx", "-o", "m.twm", "--seed", "7")
    seven = cli("run", "m.onnx", "--seed", "7").out
    assert "float32[4]" in seven and cli("run", "m.twm").out == seven
    others = [cli("run", "m.twm", "--seed", "8"), cli("run", "m.onnx"), cli("run", "m.onnx")]
    assert len({seven, *(result.out for result in others)}) == 4
