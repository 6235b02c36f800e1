"""What TorchRec's collections become. Only a model that has one imports this."""

from __future__ import annotations

import itertools

import torch
import torchrec
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from .._library import Error
from ._batch import Batch, indices, per_id_weights
from ._lookup import look_up
from ._modules import ShardedModule


class _Collection(ShardedModule):
    _feature_names: list[list[str]]  # TorchRec's, by table

    def _read(self, features: torchrec.KeyedJaggedTensor, is_weighted: bool) -> Batch:
        if not isinstance(features, torchrec.KeyedJaggedTensor):
            raise Error(
                f"the features are a {type(features).__name__}; allowed: a KeyedJaggedTensor"
            )
        device, keys = self._gradients.runtime.device, features.keys()
        ids = indices(features.values(), "the features' values", device)
        offsets = indices(features.offsets(), "the features' offsets", device)
        counts = features.stride_per_key()
        if offsets.shape != (sum(counts) + 1,) or min(counts, default=0) < 0:
            raise Error(
                f"the features have {offsets.numel() - 1} lengths; allowed: {sum(counts)}, for "
                f"{len(keys)} keys with {counts} bags"
            )
        # On a GPU the test would wait for the device.
        if offsets.is_cpu and (total := int(offsets[-1]) - int(offsets[0])) != ids.numel():
            raise Error(
                f"the features' lengths add up to {total}; allowed: {ids.numel()}, as the values"
            )
        places = dict(zip(keys, zip(itertools.accumulate(counts, initial=0), counts)))
        try:
            bags = [places[name] for names in self._feature_names for name in names]
        except KeyError as name:
            raise Error(f"the features lack the key {name}; they have {keys}") from None
        given = [features.values(), features.offsets(), features.weights_or_none()]
        weights = per_id_weights(given[2], ids, "the features' weights") if is_weighted else None
        return Batch(ids, offsets, weights, bags, None, given)


class ShardedEmbeddingBagCollection(torchrec.EmbeddingBagCollection, _Collection):
    """An `EmbeddingBagCollection` after `shard()`."""

    def _batch(self, features: torchrec.KeyedJaggedTensor) -> Batch:
        features = maybe_td_to_kjt(features)
        batch = self._read(features, self.is_weighted())
        inverse = features.inverse_indices_or_none()
        if inverse is None or not inverse[1].numel():
            counts = {count for _, count in batch.bags}
            if len(counts) > 1:
                raise Error(f"the keys have {sorted(counts)} bags, which needs inverse_indices")
            batch.shape = (counts.pop(), sum(self._lengths_per_embedding))
        return batch

    @torch.compiler.disable
    def forward(self, features: torchrec.KeyedJaggedTensor) -> torchrec.KeyedTensor:
        batch = self._checked_batch(features)
        outputs = look_up(self._reader, batch, self._output_dtype)
        values = outputs[0]
        if batch.shape is None:
            samples = dict(zip(*features.inverse_indices()))
            names = itertools.chain(*self._feature_names)
            values = torch.cat([o.index_select(0, samples[n]) for o, n in zip(outputs, names)], 1)
        return torchrec.KeyedTensor(self._embedding_names, self._lengths_per_embedding, values)


class ShardedEmbeddingCollection(torchrec.EmbeddingCollection, _Collection):
    """An `EmbeddingCollection` after `shard()`."""

    def _batch(self, features: torchrec.KeyedJaggedTensor) -> Batch:
        return self._read(maybe_td_to_kjt(features), False)

    @torch.compiler.disable
    def forward(self, features: torchrec.KeyedJaggedTensor) -> dict[str, torchrec.JaggedTensor]:
        features = maybe_td_to_kjt(features)
        batch = self._checked_batch(features)
        outputs = look_up(self._reader, batch, self._output_dtype)
        keys = itertools.chain(*self._embedding_names_by_table)
        names = itertools.chain(*self._feature_names)
        return {
            key: torchrec.JaggedTensor(
                values=rows,
                lengths=features.lengths()[first : first + count],
                weights=features[name].values() if self.need_indices() else None,
            )
            for key, name, rows, (first, count) in zip(keys, names, outputs, batch.bags)
        }
