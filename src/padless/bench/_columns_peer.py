"""TensorFlow's DenseFeatures, in a process of its own: its libraries can clash with torch's.

It reads the batch and the tables from `inputs.npz` in a folder, leaves its result there in
`result.npy`, and then runs once for each line of standard input, which names the mode.
"""

import sys
from pathlib import Path

import numpy as np


def serve(folder: Path, threads: int) -> None:
    import tensorflow as tf
    import tf_keras

    tf.config.set_visible_devices([], "GPU")
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    arrays = dict(np.load(folder / "inputs.npz"))
    batch, columns = {}, []
    for key, values in arrays.items():
        if f"{key}_table" in arrays:
            table = arrays[f"{key}_table"]
            ids = tf.feature_column.categorical_column_with_hash_bucket(key, len(table))
            fill = tf.constant_initializer(table)
            columns.append(tf.feature_column.embedding_column(ids, table.shape[1], "mean", fill))
        elif key.endswith("_table"):
            continue
        else:
            columns.append(tf.feature_column.numeric_column(key))
        batch[key] = tf.constant(values)
    layer = tf_keras.layers.DenseFeatures(columns)
    modes = {"eager": layer, "function": tf.function(layer)}
    np.save(folder / "result.npy", modes["function"](batch).numpy())
    print("ready", flush=True)
    for line in sys.stdin:
        modes[line.strip()](batch)
        print("done", flush=True)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), int(sys.argv[2]))
