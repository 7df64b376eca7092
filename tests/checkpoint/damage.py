"""Reaching into a checkpoint's files."""


def shards_of(folder):
    return sorted(folder.glob("*.safetensors"))


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
