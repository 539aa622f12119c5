"""The extension that ops/ builds. Addresses are plain integers. Calls that can wait release the GIL."""

from collections.abc import Callable, Sequence
from typing import Any, final

def bind_mpi(isend: int, issend: int, irecv: int, test: int, byte: int, /) -> None: ...
def await_request(request: int, /) -> None:
    """Poll the MPI request at this address: a short spin, then sleeps."""

def bind_mxnet(
    version: int,
    array_type: type,
    functions: dict[str, int],
    self_test: Callable[[], None],
    prepare_gpu: Callable[[], None],
    /,
) -> None:
    """`self_test` is called before the first push, and `prepare_gpu` before the first of a GPU array.

    One that raises is called again at the next.
    """

def describe_ndarray(array: Any, /) -> tuple[int, int, int]:
    """An MXNet array's storage type, its device, and a number that views of one array share."""

def can_receive(output: Any, input: Any, /) -> bool:
    """Whether two MXNet arrays are dense and alike, on one device, and either the same or apart."""

def batch_norm_operator(
    make_workspace: Callable[[int, int, int], bytes | str], prepare_context: Callable[[str], None], /
) -> int:
    """The creator to register with MXNet.

    Before the first pass on a context, such as "gpu(0)", the script's thread calls `prepare_context`. A pass
    on a GPU that finds no idle workspace asks for one by its device, type and channels, or gets the error.
    """

def batch_norm_is_used() -> bool: ...
def connect_batch_norm(queue: Queue | None, space: bytes, operation: bytes, /) -> None:
    """See ops/batch_norm/batch_norm_peers.h."""

def disconnect_batch_norm() -> None: ...
def batch_norm_alone(work: bytes, sums: int, workspace: bytes, /) -> None:
    """A pass on a GPU without MXNet or other ranks, for testing the kernels."""

def is_recording() -> bool:
    """As `mx.autograd.is_recording`, whose way through ctypes is too slow to take for every tensor."""

def take_fresh_marks(arrays: list[Any], /) -> bool:
    """If backward has written the gradients of all these MXNet arrays, mark them stale and say so."""

# The numbers; two int64 for each gradient: its Formula and its place in the numbers; five arrays or None
# for each: the weight, its float32 master and the states; the member and members of shards, or 0 and 1.
_Update = tuple[Numbers, bytes, HeldArrays, int, int]

def push_update(priority: int, gradients: list[Any], update: _Update, /) -> None:
    """An engine op that updates by gradients which hold their sums already."""

def hold_until_given(arrays: list[Any], numbers: Numbers, /) -> None:
    """An engine op that keeps writers off the arrays. It counts as an update that waits for the numbers."""

def read_blocked(array: Any, target: int, nbytes: int, /) -> bool:
    """For an MXNet array that no op is writing: if it has a blocked layout, copy its values and say so."""

def bind_gpu(number: int, device: Device, stream: int, /) -> None:
    """This and the next are in ops/update/gpu_update.h."""

def bind_update_kernels(device: int, formula: int, dtype: int, kernels: Sequence[int], /) -> None: ...
def await_launch(ticket: Ticket, seconds: float, /) -> bool:
    """Whether the use is on a GPU's stream, or has ended."""

def end_of(ticket: Ticket, /) -> Event | None:
    """The event at which the use is complete, if it is on a GPU's stream and has not ended."""

def take_in(arrays: list[Any], written: bool, /) -> tuple[bytes, bytes, object] | None:
    """The tensors' words of a signature, a transfer's table, and what keeps the memory. It orders no streams.

    The list has DLPack capsules, or arrays of one library with DLPack's C exchange API. The result is None
    unless all can be exchanged as they are, on one device. If they are `written`, they are the outputs too.
    """

def read_capsule(capsule: object, /) -> tuple[int, int | None, list[int], bool, bool]:
    """DLPack's address, type if it is ours, and shape, and whether it is row-major, and writable."""

def current_stream(array: Any, device: int, /) -> int | None:
    """That of the array's library on this GPU, if it has DLPack's C exchange API."""

def take_snapshot(getters: list[Callable[[], list[Any] | None]], /) -> list[Any]: ...
def matches_snapshot(getters: list[Callable[[], list[Any] | None]], snapshot: list[Any], /) -> bool:
    """Whether the getters still give the very objects that they gave for the snapshot."""

def set_update_threads(threads: int, /) -> None: ...
def use_simd(wanted: bool, /) -> str:
    """Choose the host loops, and return their name."""

def combine(
    output: int, inputs: Sequence[int], count: int, dtype: int, combiner: int, scale: float, divisor: int, /
) -> None:
    """Reduce host buffers in the order given."""

def convert(
    output: int, output_dtype: int, input: int, input_dtype: int, count: int, scale: float, /
) -> None: ...
def call_before_bare_forks(wait: Callable[[], None], /) -> None:
    """For the forks of Python's threads that skip Python's hooks, such as subprocess's."""

def drain_for_fork() -> None:
    """Once MXNet is bound, wait until no queue has work pending."""

def skip_native_exit_handlers(status: int, /) -> None:
    """End the process with this status as soon as Python has cleaned up."""

def fail_at_exit() -> None:
    """Turn an exit status of 0 into 1."""

def exit_after(seconds: float, status: int, /) -> None:
    """Return at once, and end the process later, whatever it does by then."""

def in_forked_child() -> bool: ...
def limit_fault_handlers(seconds: float, /) -> None:
    """End the process if the handler of a segfault, or the like, takes longer."""

def chain_onto_fault_handlers() -> None:
    """Extend that limit to the handlers that were set since."""

def ignore_stop_signals_from(pid: int, /) -> None:
    """SIGTERM and SIGUSR1."""

def ping_main_thread() -> None: ...
def main_thread_answered() -> bool: ...

@final
class HeldArrays:
    """MXNet arrays, or None, for many pushes."""

    def __init__(self, arrays: list[Any], /) -> None: ...
    def count(self) -> int: ...

@final
class Numbers:
    """What a step's updates wait for."""

    def give(self, values: bytes, error: str = "", /) -> None:
        """Doubles: a `Common`, then by tensor the rates, the decays and two bias corrections. Only the first
        call counts. The updates that were waiting run before it returns, or fail with the error."""
    def are_given(self) -> bool: ...

@final
class Forecast:
    """Lets a replayed poll give a step's numbers and end without Python; see ops/host/poll.h."""

    def __init__(self, terms: bytes, sums: bytes, numbers: Numbers, values: bytes, /) -> None:
        """Doubles: this rank's terms, the sums that it expects, and what to give if it gets those."""
    def withdraw(self) -> bool:
        """Leave the poll to Python. Returns False if it has come true already."""

def drop_fulfilled(foreseen: dict[int, tuple[Forecast, Any]], phase: str = "", counts: Any = None, /) -> None:
    """Removes those that have come true. The other arguments are those of a callback of `gc`."""

@final
class Ticket:
    """The completion of one use."""

    def wait(self, seconds: float, /) -> bool: ...
    def error(self) -> str: ...

@final
class Transfer:
    """The tensors of one batch, between being taken from the queue and being released."""

    def __init__(self, table: bytes, /) -> None:
        """A transfer over memory that no queue knows of, from rows as `table` gives them."""
    def table(self) -> bytes:
        """Five int64 for each row: input address, output address, bytes of input, dtype, device."""
    def time_phases(self) -> None:
        """Before it starts. On a GPU, `times` has no phases without this."""
    def ring(self) -> int: ...
    def uses(self) -> list[tuple[int, float, float]]:
        """For each entry its tag, and when it was submitted and ready, on time.monotonic()."""
    def times(self) -> tuple[float, float, float, float] | None:
        """Once it is finished: when, and a plan's seconds of pack, reduce and unpack."""
    def set_outputs(self, addresses: Sequence[int], /) -> None: ...
    def finish(self, error: str = "", /) -> None:
        """Release whatever waits on the tensors, from any thread. Only the first call counts."""

@final
class Window:
    """Shared memory among the ranks of one host."""

    def __init__(self, address: int, slot_bytes: int, position: int, size: int, spin: float, /) -> None: ...
    @staticmethod
    def bytes_needed(slot_bytes: int, size: int, /) -> int: ...

# As in ops/host/schedule.h: the peers' ranks, the own position among them, the owners and the most peers
_Tiers = Sequence[tuple[Sequence[int], int, int, int]]
_Message = tuple[int, int, int, int]  # peer, first part, parts, summands
# Sends, receives, the parts that are summed, the rank's place and summands, and the total or 0 for all
_Step = tuple[list[_Message], list[_Message], tuple[int, int], int, int, int]
_Schedule = tuple[int, list[_Step], int, tuple[int, int]]  # parts, steps, turn, own parts
_Root = tuple[int, bool, bool]  # as in ops/host/flow.h

def sum_schedule(tiers: _Tiers, summands: tuple[int, int], nbytes: int, shares: bool, /) -> _Schedule:
    """What a route does with a piece. This and the next let a simulator check and cost it."""

def broadcast_schedule(tiers: _Tiers, root: int, nbytes: int, /) -> _Schedule: ...
def owners_of_parts(size: int, /) -> list[int]: ...

# For each dtype of the batch: dtype, wire dtype, combiner, prescale, postscale, divisor, and perhaps
# the threshold of 2bit compression
_Recipe = Sequence[tuple[int, int, int, float, float, int] | tuple[int, int, int, float, float, int, float]]

@final
class Pipeline:
    """The pieces that one thread has on the network."""

@final
class Route:
    """The way through host memory among the members of a process set; see ops/host/route.h."""

    def __init__(
        self,
        pipeline: Pipeline,
        link: tuple[int, int, int],
        tiers: _Tiers,
        piece_bytes: int,
        summands: tuple[int, int],
        windows: Sequence[Window],
        owners: int,
        /,
    ) -> None:
        """The link is an MPI communicator's handle, the first of 64 tags, and the most bytes of a message."""
    def allreduce(self, transfer: Transfer, recipe: _Recipe, /) -> None:
        """Reduce the rows, without finishing the transfer."""
    def broadcast(self, transfer: Transfer, root: _Root, /) -> None: ...

@final
class Replay:
    """How a batch runs without Python; see ops/host/replays.h."""

def host_plan(
    route: Route,
    flow: int,
    recipe: _Recipe,
    slice_bytes: int,
    order: Sequence[int],
    own: int,
    share_bytes: Sequence[Sequence[int]],
    root: _Root,
    /,
) -> Replay:
    """How a batch runs through host memory; see ops/host/job.h."""

def poll_plan(route: Route, conclude: Callable[[Transfer, bytes], None], /) -> Replay:
    """`conclude` ends any poll that no forecast ends. It gets the sums, if a forecast has made them."""

def fuse(traits: bytes, threshold: int, /) -> list[bytes]:
    """From three int64 for each entry, each batch as int32 indexes; see ops/queue/fusion.h."""

@final
class Replays:
    """The plans by which `Cycle.advance` runs rounds without returning. At first it is not enabled."""

    def remember(self, bits: bytes, traits: bytes, plan: Replay, /) -> None:
        """For a batch of these cache bits (int32), whose entries have these traits."""
    def reset(self, fusion_threshold: int, /) -> None:
        """Forget all plans."""
    def enable(self, enabled: bool, /) -> None:
        """Any thread may call. It holds for every round that ends afterwards."""
    def take_last_uses(self) -> bytes:
        """For each bit that was replayed since the last call, two int64: it, and its last round from 1."""
    def totals(self) -> tuple[int, int, int, int]:
        """The batches of tensors, the polls, and the entries and bytes that were replayed."""
    def recent(self) -> list[tuple[int, int, int]]:
        """The first bit, the entries and the bytes of the last few batches since `take_last_uses`."""

@final
class Queue:
    """The uses of every name, oldest first."""

    def __init__(self) -> None: ...
    def push(
        self,
        space: bytes,
        key: int | str,
        operation: bytes,
        priority: int,
        inputs: Any,
        outputs: Any,
        update: _Update | None = None,
        residuals: list[Any] | None = None,
        /,
    ) -> None:
        """Submit MXNet arrays (one, a list, or HeldArrays in place). An output may be None."""
    def push_tracked(
        self,
        space: bytes,
        key: int | str,
        operation: bytes,
        priority: int,
        inputs: Any,
        outputs: Any,
        tag: int = 0,
        /,
    ) -> Ticket: ...
    def submit(
        self,
        space: bytes,
        key: int | str,
        signature: bytes,
        table: bytes,
        event: int,
        tag: int,
        in_background: bool = False,
        residuals: bytes = b"",
        forecast: Forecast | None = None,
        waiters: tuple[Numbers, int] = ...,
        /,
    ) -> Ticket:
        """Submit memory that is ready now, once the CUDA event has happened, or once that many updates wait
        for the numbers. A fork does not wait for the ranks to agree on what is `in_background`.
        `residuals` has an address for each row, or is empty."""
    def take(self, which: bytes | Sequence[bytes], /) -> Transfer:
        """Remove the oldest use of each of these cache bits (int32) or names."""
    def bind(self, name: bytes, bit: int, /) -> None: ...
    def unbind(self, bit: int, /) -> None: ...
    def misses(self) -> list[tuple[bytes, bytes, str]]:
        """Name, signature and fault of the ready uses that no cache bit stands for, each given once."""
    def outstanding(self) -> list[tuple[bytes, bytes, bool, float, bool]]:
        """Name, signature, readiness and seconds in that state of each name's oldest use.

        The last field tells whether a thread has waited for any use of the name.
        """
    def pending(self) -> int:
        """Uses that are submitted and not finished."""
    def longest_wait(self) -> float:
        """Seconds for which the oldest ready use has waited to be taken."""
    def running_for(self) -> float:
        """Seconds since uses were last taken, or 0 if all that were taken have finished."""
    def await_drained(self, seconds: float, /) -> bool: ...
    def set_batching(self, cycle_seconds: float, threshold: int, /) -> None: ...
    def set_gpu_spin(self, seconds: float, /) -> None:
        """Let the coordinator spin this long for the next GPU tensor of a bucket."""
    def gpu_spin(self) -> float: ...
    def set_idle_spin(self, seconds: float, /) -> None:
        """Let the coordinator spin this long for any tensor before it sleeps."""
    def end_step(self) -> None: ...
    def waited(self) -> float:
        """Summed over the steps: the seconds from the last tensor's being ready to the last one's release."""
    def busy_seconds(self) -> float:
        """For how long any batch has been running."""
    def wake(self) -> None: ...
    def close(self, reason: str, /) -> None:
        """Refuse further uses, with this message, except from the coordinator's thread."""

@final
class Cycle:
    """The coordinator's native loop."""

    def __init__(self, queue: Queue, replays: Replays, pipeline: Pipeline, route: Route | None, /) -> None:
        """The rounds take the route, which must have a pipeline of its own."""
    def start(self, plan: Replay, transfer: Transfer, priority: int, nbytes: int, /) -> None:
        """A plan for host memory runs in the next `advance` or `flush`, or if sliced, after each round."""
    def flush(self) -> None: ...
    def drain(self) -> None:
        """Finish the sliced ones too."""
    def round(self, header: bytes, standing: bytes, /) -> bytes:
        """The AND of all ranks' offers: `header`, then the ready cache bits ORed with `standing`."""
    def advance(
        self, header: bytes, standing: bytes, patience: float, must_attend_rounds: bool, /
    ) -> bytes | None:
        """Wait for news, for `patience` seconds at most, and then hold a round, until one is not replayed.

        Returns None instead if there are misses or the queue was woken, or if there is nothing to
        offer. With `must_attend_rounds`, as with bits on offer, it only pauses and holds a round anyway.
        """
    def lateness(self) -> tuple[float, int, float, float]:
        """Seconds that this rank kept others waiting before the last round; the number of that round,
        this rank's seconds in it, and how many of those it had work waiting."""

@final
class Device:
    """One GPU, for native code; see ops/gpu/device.h. Streams are addresses. It need not be current."""

    def __init__(self, driver: bytes, context: int, /) -> None: ...
    def is_capturing(self, stream: int, /) -> bool: ...
    def record(self, stream: int, sleeps: bool = False, /) -> Event:
        """Unless it `sleeps`, a wait for the event spins."""
    def call(self, function: Callable[[], Any], /) -> Any:
        """With this GPU current, and free to allocate while another thread captures a CUDA graph."""
    def trim(self) -> None: ...

@final
class Event:
    def handle(self) -> int:
        """CUDA's, which is valid as long as this object."""
    def has_happened(self) -> bool: ...
    def wait(self) -> None: ...
    def hold_up(self, stream: int, /) -> None:
        """Make the stream wait for it."""

# A kernel for each slot; the bytes of a source's and a target's element; a Cast's scale, divisor and neutral
# bits, and whether it is a copy; and for each piece four int64, as the columns of a plan's Move.
_Move = tuple[Any, ...]

@final
class Lane:
    """One device's part of a ring; see ops/gpu/lane.h."""

    def __init__(self, device: Device, stream: int, grow: int, is_batched: bool, /) -> None: ...
    def add_comm(self, comm: int, /) -> None: ...
    def move_alone(self, key: bytes, move: _Move, base: int, /) -> None:
        """A pack without a batch, for testing and timing the kernel. The pieces' tensors all start at 0."""

@final
class Rings:
    """Those of one process set and ordering of devices."""

@final
class Launcher:
    """What all GPU batches of a back end share; see ops/gpu/launcher.h."""

    def __init__(self, nccl: bytes, spin_seconds: float, /) -> None: ...
    def add_rings(self, process_set: int, lanes: Sequence[Sequence[Lane]], /) -> Rings: ...
    def remove_rings(self, rings: Rings, /) -> None: ...
    def launch_on_a_thread(self) -> None: ...
    def settle(self) -> None: ...
    def close(self) -> None: ...
    def stop(self, reason: str, /) -> None: ...
    def reason_to_stop(self) -> str: ...
    def fail_flights(self, error: str, /) -> None: ...
    def call_under_way(self) -> tuple[int, int] | None: ...

def gpu_plan(
    launcher: Launcher,
    rings: Rings,
    ring_count: int,
    layout: bytes,
    packs: Sequence[_Move],
    encodes: Sequence[tuple[str, Any]],
    stages: Sequence[tuple[str, Any]],
    unpacks: Sequence[_Move],
    decodes: Sequence[tuple[str, Any]],
    sums: tuple[bytes, bool, bool] | None,
    /,
) -> Replay:
    """How a batch runs on GPUs; see ops/gpu/program.h. backends/nccl/program.py writes the arguments."""
