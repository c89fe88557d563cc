"""Arrays of libraries that dragonrt knows only by a protocol, and a way to keep a stream busy."""

import dragonrt

_SPIN = """extern "C" __global__ void spin(long long cycles) {
  const long long start = clock64();
  while (clock64() - start < cycles) {}
}"""


def keep_busy(stream, seconds=0.2):
    """What follows on the stream is late enough for any unordered work to overtake it."""
    dragonrt.compile(source=_SPIN)["spin"].launch(1, 1, int(seconds * 2e9), stream=stream)


class ByInterface:
    def __init__(self, array, stream=None, read_only=False):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | {
            "data": (array.data.ptr, read_only),
            "stream": stream and stream.ptr,
        }


class ByDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()
