"""Feature columns: from a raw data frame to model input, with TensorFlow's names and ids."""

from padless.columns._base import CategoricalColumn, DenseColumn, FeatureColumn, ancestry
from padless.columns._categorical import (
    HashedCategoricalColumn,
    IdentityCategoricalColumn,
    VocabularyCategoricalColumn,
    categorical_column_with_hash_bucket,
    categorical_column_with_identity,
    categorical_column_with_vocabulary_file,
    categorical_column_with_vocabulary_list,
)
from padless.columns._crossed import CrossedColumn, crossed_column
from padless.columns._embedding import (
    EmbeddingColumn,
    SharedEmbeddingColumn,
    embedding_column,
    shared_embeddings,
)
from padless.columns._features import Bags, Features
from padless.columns._indicator import IndicatorColumn, indicator_column
from padless.columns._layers import DenseFeatures, SequenceFeatures
from padless.columns._numeric import (
    BucketizedColumn,
    NumericColumn,
    bucketized_column,
    numeric_column,
)
from padless.columns._sequence import (
    SequenceCategoricalColumn,
    SequenceNumericColumn,
    sequence_categorical_column_with_hash_bucket,
    sequence_categorical_column_with_identity,
    sequence_categorical_column_with_vocabulary_file,
    sequence_categorical_column_with_vocabulary_list,
    sequence_numeric_column,
)
from padless.columns._state import State
from padless.columns._vocabulary import build_vocabulary
from padless.columns._weighted import WeightedCategoricalColumn, weighted_categorical_column

__all__ = [
    "Bags",
    "BucketizedColumn",
    "CategoricalColumn",
    "CrossedColumn",
    "DenseColumn",
    "DenseFeatures",
    "EmbeddingColumn",
    "FeatureColumn",
    "Features",
    "HashedCategoricalColumn",
    "IdentityCategoricalColumn",
    "IndicatorColumn",
    "NumericColumn",
    "SequenceCategoricalColumn",
    "SequenceFeatures",
    "SequenceNumericColumn",
    "SharedEmbeddingColumn",
    "State",
    "VocabularyCategoricalColumn",
    "WeightedCategoricalColumn",
    "ancestry",
    "bucketized_column",
    "build_vocabulary",
    "categorical_column_with_hash_bucket",
    "categorical_column_with_identity",
    "categorical_column_with_vocabulary_file",
    "categorical_column_with_vocabulary_list",
    "crossed_column",
    "embedding_column",
    "indicator_column",
    "numeric_column",
    "sequence_categorical_column_with_hash_bucket",
    "sequence_categorical_column_with_identity",
    "sequence_categorical_column_with_vocabulary_file",
    "sequence_categorical_column_with_vocabulary_list",
    "sequence_numeric_column",
    "shared_embeddings",
    "weighted_categorical_column",
]
