"""Publish versions of a model's weights, and take them whole into replicas on any node."""

from gpuferry.weights import aio
from gpuferry.weights.publisher import Publisher
from gpuferry.weights.shards import Shard
from gpuferry.weights.subscriber import Subscriber

__all__ = ["Publisher", "Shard", "Subscriber", "aio"]
