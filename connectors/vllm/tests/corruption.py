"""Functions that corrupt a stored block. Each takes a Redis client and the block's key."""


def rewrite_value(transform):
    return lambda client, key: client.set(key, transform(client.get(key)))


def flip_bit(offset: int):
    return rewrite_value(lambda value: value[:offset] + bytes([value[offset] ^ 1]) + value[offset + 1 :])


def replace_with_set(client, key):
    client.delete(key)
    client.sadd(key, "member")


def swap_values(client, first_key, second_key):
    client.mset({first_key: client.get(second_key), second_key: client.get(first_key)})


# Maps a description to the corruption function and the expected Fault.
CORRUPTIONS = {
    "header bit flip": (flip_bit(8), "header"),
    "checksum bit flip": (flip_bit(48), "checksum"),
    "payload bit flip": (flip_bit(80), "checksum"),
    "unknown version": (rewrite_value(lambda value: value[:4] + b"\2" + value[5:]), "header"),
    "truncated": (rewrite_value(lambda value: value[:-1]), "size"),
    "empty": (rewrite_value(lambda value: b""), "size"),
    "oversized": (rewrite_value(lambda value: value * 2), "size"),
    "wrong Redis type": (replace_with_set, "size"),
}
