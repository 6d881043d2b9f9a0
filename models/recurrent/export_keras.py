"""Export small masked Keras models for the tests of `shrink-memory`; seeded weights.

    pip install tensorflow-cpu tf2onnx
    python models/recurrent/export_keras.py

Each takes int32 `ids` (batch, sequence) below 50, in which 0 is masked wherever it stands.
"""

from pathlib import Path

import keras
import tensorflow as tf
import tf2onnx

VOCABULARY, EMBEDDING, HIDDEN, CLASSES = 50, 6, 8, 3


def export(name: str, layer: keras.Layer) -> None:
    embed = keras.layers.Embedding(VOCABULARY, EMBEDDING, mask_zero=True)
    head = keras.layers.Dense(CLASSES)
    model = keras.Sequential([keras.Input([None], dtype="int32"), embed, layer, head], name="m")
    tf2onnx.convert.from_function(
        tf.function(lambda ids: model(ids)),
        [tf.TensorSpec([None, None], tf.int32, name="ids")],
        opset=15,
        output_path=str(Path(__file__).with_name(f"{name}.onnx")),
    )


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    export("keras_lstm", keras.layers.LSTM(HIDDEN))
    export("keras_gru", keras.layers.Bidirectional(keras.layers.GRU(HIDDEN, return_sequences=True)))
