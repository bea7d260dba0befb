import numpy as np

import tilewright as tw


def test_unseeded_nodes_draw_apart(tf, tmp_path):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, (8,), "x")
        tf.stack([x + draw((8,)) for draw in (tf.random.uniform, tf.random.normal) * 2], name="y")
    path = tf.io.write_graph(graph, str(tmp_path), "graph.pb", as_text=False)
    draws = np.concatenate([tw.compile(path)(np.zeros(8, np.float32)) for _ in range(2)])
    assert len(np.unique(draws, axis=0)) == 8
