"""TensorFlow Recommenders Addons' cuckoo table.

TFRA's own optimizers keep their state in separate tables, and lack row-wise Adagrad. So this keeps
Adagrad's sum in the row, and uses one graph that reads each distinct key once, which is faster.
"""

import os

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import numpy as np
import tensorflow as tf
from tensorflow_recommenders_addons.dynamic_embedding import CuckooHashTable

from bench.sides import work


class Rows:
    def __init__(self, dim: int) -> None:
        table = CuckooHashTable(tf.int64, tf.float32, tf.zeros(dim + 1), init_size=work.ROWS)
        for keys, rows in work.first_rows(dim):
            table.insert(keys, np.pad(rows, [(0, 0), (0, 1)]))

        def step(keys: tf.Tensor, gradients: tf.Tensor) -> tf.Tensor:
            distinct, places = tf.unique(keys)
            weights, sums = tf.split(table.lookup(distinct), [dim, 1], axis=1)
            summed = tf.math.unsorted_segment_sum(gradients, places, tf.size(distinct))
            sums += tf.reduce_mean(tf.square(summed), axis=1, keepdims=True)
            trained = weights - summed * (work.LR / (tf.sqrt(sums) + work.EPS))
            table.insert(distinct, tf.concat([trained, sums], axis=1))
            return tf.gather(weights, places)

        self._gradients = tf.constant(work.gradients(work.BATCH, dim))
        self._step = tf.function(step).get_concrete_function(
            tf.TensorSpec([work.BATCH], tf.int64), self._gradients
        )

    def prepare(self, keys: np.ndarray) -> tf.Tensor:
        return tf.constant(keys)

    def step(self, batch: tf.Tensor) -> tf.Tensor:
        return self._step(batch, self._gradients)

    def use_threads(self, count: int) -> None:
        """Does nothing. TensorFlow fixes its thread count at start-up, and uses every core."""
