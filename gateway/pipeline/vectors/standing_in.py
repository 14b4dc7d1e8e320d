"""Which other model may answer: as a fallback, or as a side of a split.

Vectors are kept, and compared with those of later requests. Another model's would spoil the index
without a sign. So only a model that gives the same vectors may stand in. Scores are compared only
within their request, so any reranker may.
"""

from contextlib import suppress

from gateway.core import floats
from gateway.core.errors import GatewayError
from gateway.core.vectors import Batch
from gateway.pipeline.job import ServedModel
from gateway.pipeline.split import Split


def may_stand_in(other: ServedModel, model: ServedModel, request: Batch) -> bool:
    if request.has_ids:  # they mean something else to another tokenizer
        return False
    return request.task == "rerank" or floats.are_alike(_sample(other), _sample(model))


def side_for(split: Split, request: Batch) -> ServedModel:
    heaviest = split.side(None)
    sides = [one for one in split.sides if one is heaviest or may_stand_in(one, heaviest, request)]
    return split.drawn(sides, request.query or str(request.inputs[0]))


def _sample(model: ServedModel) -> bytes | None:
    with suppress(GatewayError):
        return model.generator.vectorizer("embed").sample
    return None
