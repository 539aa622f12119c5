"""What the pack kernel must compute, in NumPy, and a check that runs on a GPU or on its stand-in."""

import numpy as np

from kvstore_hvd.backends.nccl.casts import Cast
from kvstore_hvd.backends.nccl.contexts import Context
from kvstore_hvd.backends.nccl.plan import Move
from kvstore_hvd.backends.nccl.program import compile_move
from kvstore_hvd.control.operation import DType
from kvstore_hvd.settings import Settings

NO_SOURCE, TILE_BYTES = -1, 16384  # as in cuda/pack.cu
_REAL = [dtype for dtype in DType if dtype not in (DType.bool, DType.complex64, DType.complex128)]
_ON_WIRE = [
    *((dtype, DType.float16) for dtype in (DType.float32, DType.float64)),
    *((dtype, DType.int64) for dtype in (DType.uint8, DType.int8, DType.int32)),
]
PAIRS = [*((dtype, dtype) for dtype in _REAL), *_ON_WIRE, *(pair[::-1] for pair in _ON_WIRE)]
PAIR_NAMES = [f"{source.name}-{target.name}" for source, target in PAIRS]


def decode(data, dtype):
    """Bytes as numbers. NumPy has no bfloat16, so that becomes float32."""
    if dtype is DType.bfloat16:
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, dtype.name)


def encode(values, dtype):
    if dtype is DType.bfloat16:
        # Eight significant bits, ties to even.
        fraction, exponent = np.frexp(np.asarray(values, np.float64))
        rounded = np.ldexp(np.rint(fraction * 256), exponent - 8).astype(np.float32)
        return (rounded.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    return np.asarray(values).astype(dtype.name).tobytes()


def apply_cast(cast, data):
    values = decode(data, cast.source)
    if values.dtype.kind == "f":
        real = np.float64 if DType.float64 in cast[:2] else np.float32
        values = values.astype(real) * real(cast.scale) / real(cast.divisor)
        return encode(values.astype(np.float32) if cast.target is DType.float16 else values, cast.target)
    whole = (values * np.float64(cast.scale) if cast.scale != 1 else values).astype(np.int64)
    return encode(np.sign(whole) * (np.abs(whole) // cast.divisor), cast.target)


def random_data(rng, dtype, count):
    if "float" in dtype.name:
        return encode(rng.normal(0, 30, count), dtype)
    limits = np.iinfo(dtype.name)
    return encode(rng.integers(limits.min // 2, limits.max // 2, count), dtype)


class Device:
    """Bytes to and from a `Cuda`'s memory."""

    def __init__(self, cuda):
        cuda.use(0)
        self.cuda, self.stream = cuda, cuda.stream()

    def put(self, data):
        """An allocation of exactly this size, so that a sanitizer sees a read past its end."""
        memory, host = self.cuda.allocate(len(data)), np.frombuffer(data, np.uint8)
        self.cuda.copy(memory.ptr, host.ctypes.data, len(data), self.stream)
        self.wait()
        return memory

    def get(self, memory, nbytes):
        host = np.empty(nbytes, np.uint8)
        self.cuda.copy(host.ctypes.data, memory.ptr, nbytes, self.stream)
        self.wait()
        return host.tobytes()

    def wait(self):
        self.stream.synchronize()


class DeviceArray:
    def __init__(self, cuda, values):
        self._device, self._like = Device(cuda), values
        self._memory = self._device.put(values.tobytes())
        self.ptr = self._memory.ptr

    def get(self):
        data = self._device.get(self._memory, self._like.nbytes)
        return np.frombuffer(data, self._like.dtype).reshape(self._like.shape)


class Mover:
    """Launches the pack kernel on a stream of its own."""

    def __init__(self, cuda, batched=True):
        settings = Settings(batch_d2d_memcopies=batched)
        self._context = Context(cuda, 0, settings, lambda: self.stream.synchronize(), print)
        self.stream = self._context.stream

    def launcher(self, key, cast, pieces):
        """A function of the targets' base. `pieces` has a row for each: source, target and element count."""
        move = compile_move(Move(cast, np.zeros(len(pieces), int), *np.transpose(pieces)), [self._context])
        return lambda base: self._context.lane.move_alone(key.encode(), move, base)


def check_random_pieces(cuda, pair, seed, *, scale=1.0, divisor=1, batched=True, pieces=40):
    """Moves pieces of random sizes between random byte addresses. No byte around them may change."""
    rng, device = np.random.default_rng(seed), Device(cuda)
    cast = Cast(*pair, scale, divisor, neutral=0x3C * (seed % 2))
    size, tile = cast.target.itemsize, TILE_BYTES // max(cast.source.itemsize, cast.target.itemsize)
    rows, sources, expected = [], [], bytearray()
    for _ in range(pieces):
        count = int(
            rng.choice([rng.integers(1, 200), tile + rng.integers(-40, 40), rng.integers(1, 3 * tile)])
        )
        # Half of the addresses suit their element type, as arrays' do; the rest are anywhere.
        whole = rng.random() < 0.5
        skip = int(rng.integers(40)) * (cast.source.itemsize if whole else 1)
        expected += rng.bytes(int(rng.integers(1, 150)))
        expected += rng.bytes(-len(expected) % size if whole else 0)
        if seed % 2 and rng.random() < 0.1:
            rows.append((NO_SOURCE, len(expected), count))
            expected += cast.neutral.to_bytes(size, "little") * count
        else:
            data = random_data(rng, cast.source, count)
            sources.append(device.put(bytes(skip) + data))
            rows.append((sources[-1].ptr + skip, len(expected), count))
            expected += apply_cast(cast, data)
    expected += rng.bytes(64)
    before = np.frombuffer(expected, np.uint8).copy()
    for _, start, count in rows:
        before[start : start + count * size] ^= 0xFF
    target, mover = device.put(before.tobytes()), Mover(cuda, batched)
    mover.launcher("key", cast, rows)(target.ptr)
    mover.stream.synchronize()
    result = np.frombuffer(device.get(target, len(expected)), np.uint8)
    np.testing.assert_array_equal(result, np.frombuffer(expected, np.uint8), err_msg=f"{cast}, seed {seed}")
