"""A round in pieces, on one server or on several shards. The first shard leads: it alone decides what counts."""
