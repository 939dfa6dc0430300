"""Messages in a stream of bytes, each after its length."""

import struct

import msgspec

_LENGTH = struct.Struct("<I")
_ENCODER = msgspec.msgpack.Encoder()


def append_frame(buffer: bytearray, message: object) -> None:
    payload = _ENCODER.encode(message)
    buffer += _LENGTH.pack(len(payload))
    buffer += payload


def take_frames(buffer: bytearray, most_bytes: int = 2**32) -> list[bytearray]:
    """Removes the whole ones. Raises `ValueError` as soon as a longer one is announced."""
    frames, start = [], 0
    while len(buffer) - start >= _LENGTH.size:
        (length,) = _LENGTH.unpack_from(buffer, start)
        if length > most_bytes:
            raise ValueError(f"a message of {length} bytes is over the limit of {most_bytes}")
        if (end := start + _LENGTH.size + length) > len(buffer):
            break
        frames.append(buffer[start + _LENGTH.size : end])
        start = end
    del buffer[:start]
    return frames
