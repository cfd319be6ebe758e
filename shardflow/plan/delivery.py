"""The end of a batched chain, which the loader runs itself so that it can keep the ranks in step."""

from dataclasses import dataclass, replace

from shardflow.streams.batch import Batch
from shardflow.streams.stream import Slice, Stream
from shardflow.streams.transform import Step, Transform


@dataclass(frozen=True)
class Delivery:
    """The loader takes records from `stream`, makes steps of them as `batch` says (else one record a step), stops
    after `limit` steps, and passes each through the `finishing` stages."""

    stream: Stream
    batched: bool
    batch: Batch | None = None
    finishing: tuple[Step, ...] = ()
    limit: int | None = None

    @classmethod
    def of(cls, stream: Stream) -> Delivery:
        delivery = cls(stream, stream.traits.batched)
        while delivery.batched and (shorter := delivery._peeled()):
            delivery = shorter
        if isinstance(delivery.stream, Batch):
            return replace(delivery, stream=delivery.stream.upstream, batch=delivery.stream)
        return delivery

    def _peeled(self) -> Delivery | None:
        stream = self.stream
        if isinstance(stream, Transform) and stream.steps[-1].stage.one_to_one:
            *earlier, last = stream.steps
            rest = replace(stream, steps=tuple(earlier)) if earlier else stream.upstream
            return replace(self, stream=rest, finishing=(last, *self.finishing))
        if isinstance(stream, Slice) and stream.salt == stream.upstream.traits.salt:  # a `header`, not a share
            limit = stream.stop if self.limit is None else min(stream.stop, self.limit)
            return replace(self, stream=stream.upstream, limit=limit)
        return None

    @property
    def step_size(self) -> int:
        return self.batch.size if self.batch else 1
