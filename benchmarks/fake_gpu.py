"""A GPU that computes nothing: its tensors have only shapes, and what it is asked to do is counted.

It is torch's spare device type, since a CPU build of torch can take no gradient on a fake CUDA device. Tensors on the
host stay real, but nothing reads or writes the large ones of a model's types, so they take no memory.
`FakeGpu` changes torch for the rest of the process.
"""

import itertools
import sys
import weakref
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from hf_detonation._upstream.dtensor_internals import unseen_rows

aten = torch.ops.aten
_NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set_"}
_NO_LAUNCH |= {"wait_tensor", "_wrap_tensor_autograd", "record_stream", "is_pinned"}
# What comes back in a larger copy is a payload, which no one reads.
_MOST_FILLED_BYTES = 1 << 20
_FILLING = {"full", "zeros", "zeros_like", "new_zeros"}
_OF_A_MODEL = (torch.float32, torch.bfloat16, torch.int8)


class Memory:
    """The live storages. Each has a kind, which may be learnt after its peak, so the peak is found afterwards."""

    def __init__(self):
        self._numbers, self._sizes, self._kinds = weakref.WeakKeyDictionary(), {}, {}
        self._counter = itertools.count(1)
        self._total = self.most = 0
        self.restart()

    def restart(self):
        self._start, self._changes = dict(self._sizes), []

    def track(self, storage, kind):
        if storage not in self._numbers:
            number = self._numbers[storage] = next(self._counter)
            self._kinds[number] = kind()
            weakref.finalize(storage, self._resize, number, 0)
        self._resize(self._numbers[storage], storage.nbytes())

    def knows(self, tensor):
        return tensor.untyped_storage() in self._numbers

    def number_of(self, tensor):
        return self._numbers[_rows_of(tensor).untyped_storage()]

    def label(self, tensors, kind):
        """Those that lie elsewhere are passed over."""
        self._kinds |= {self.number_of(tensor): kind for tensor in map(_rows_of, tensors) if self.knows(tensor)}

    def peak(self):
        """The bytes of each kind, at the moment since `restart` when there were most in all."""
        sizes, totals = dict(self._start), [sum(self._start.values())]
        for number, size in self._changes:
            totals.append(totals[-1] + size - sizes.get(number, 0))
            sizes[number] = size
        kinds = Counter()
        for number, size in (self._start | dict(self._changes[: totals.index(max(totals))])).items():
            kinds[self._kinds[number]] += size
        return kinds

    def _resize(self, number, size):
        if self._sizes.get(number, 0) != size:
            self._changes.append((number, size))
            self._total += size - self._sizes.get(number, 0)
            self._sizes[number], self.most = size, max(self.most, self._total)


class FakeGpu(TorchDispatchMode):
    """`counts` has launches, waits for the device, and copies that do not wait. An operator counts as one launch.

    It also has the bytes that are uploaded.
    """

    def __init__(self):
        super().__init__()
        self.counts, self.memory, self.kind = Counter(), Memory(), "activations"
        self.host_memory, self._untouched = Memory(), weakref.WeakSet()
        self.on_collective = lambda tensor: None
        self._fake, self._layouts = FakeTensorMode(allow_non_fake_inputs=True), {}
        _setup_privateuseone_for_python_backend("gpu", _Driver(self))
        self.device = torch.device("gpu", 0)
        self._autocast = torch.library.Library("_", "IMPL")  # it casts nothing, so `_autocast` does
        self._autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
        torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor` reaches the device by a copy that we see
        self._attributes = vars(FakeTensor(self._fake, torch.empty(0, device="meta"), self.device))
        torch.autograd.set_multithreading_enabled(False)
        casts = {}
        torch.clear_autocast_cache = casts.clear
        torch.nn.functional.scaled_dot_product_attention = _autocast(_flash_attention, casts)
        torch.nn.functional.linear = _autocast(torch.nn.functional.linear, casts)
        # As if the allocator never put a tensor where another was.
        FakeTensor.data_ptr = lambda own: (self.memory.number_of(own) << 36) + own.storage_offset() * own.element_size()
        FakeTensor.tolist = lambda own: own.cpu().tolist()
        resize = torch.UntypedStorage.resize_

        def resize_and_track(storage, size):
            resize(storage, size)
            if storage.device.type == "meta":
                self.memory.track(storage, self._kind_now)
            return storage

        torch.UntypedStorage.resize_ = resize_and_track

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and hiding from the compiler takes time

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.prim.device.default and type(args[0]) is FakeTensor:
            return args[0].fake_device
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # it comes back as operators on the shards
        kwargs = kwargs or {}
        own = FakeTensor in types
        target = kwargs.get("device") or (args[0].device if func is aten.copy_.default else None)
        to_device = target is not None and target.type == self.device.type
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)  # DTensor is working out shapes
        if not (own or to_device):
            return self._run_on_host(func, args, kwargs)
        if func is aten._local_scalar_dense.default:
            self.counts["waits"] += 1
            # Triton's flags say that something is wrong, and the torch back end's that all is well.
            return torch.full((), _called_from("kernels/portable"), dtype=args[0].dtype).item()
        if func is aten.copy_.default and _are_the_same(*args[:2]):
            return args[0]  # as torch does
        if func in (aten.copy_.default, aten._to_copy.default) and target is not None:
            into, source = args[:2] if func is aten.copy_.default else (None, args[0])
            if not (to_device and type(source) is FakeTensor):
                blocking = not (kwargs.get("non_blocking") or any(args[2:]))
                self.counts["waits" if blocking else "copies"] += source.numel() > 0
                self.counts["uploaded"] += source.nbytes * to_device
                if into is None:
                    options = {"dtype": kwargs.get("dtype", source.dtype), "device": target}
                    allocate = self._run if to_device else self._run_on_host
                    into = allocate(aten.empty.memory_format, [source.shape], options)
                return into if to_device else _fetch(into)
        result, name = self._run(func, args, kwargs), func.overloadpacket.__name__
        if name == "chunk_cat":
            self.memory.label(args[0], "unreduced gradients")
        if func.namespace == "_c10d_functional" and name not in _NO_LAUNCH:
            self.on_collective(args[0])
        elif not (func.is_view or name in _NO_LAUNCH or func.namespace == "prim"):
            self.counts["launches"] += 1
        return result

    def _run(self, func, args, kwargs):
        """Fake tensors are slow, so the commonest operators go round them: views, and those that have run before."""
        if func.is_view:
            with in_kernel_invocation_manager(self._fake):
                views = func(*args, **kwargs)
            return self._wrap(views) if torch.is_tensor(views) else [self._wrap(view) for view in views]
        key = func, _described(args), _described(tuple(kwargs.items()))
        if key in self._layouts:
            if (layout := self._layouts[key]) is None:
                return args[0]
            result = self._wrap(torch.empty_strided(*layout[:2], dtype=layout[2], device="meta"))
        else:
            with self._fake:
                result = func(*args, **kwargs)
            if type(result) is FakeTensor and torch.Tag.inplace_view not in func.tags:
                if args and result is args[0]:
                    self._layouts[key] = None
                elif not self.memory.knows(result):
                    self._layouts[key] = _described(result)
        for each in result if isinstance(result, list | tuple) else [result]:
            if type(each) is FakeTensor:
                self.memory.track(each.untyped_storage(), self._kind_now)
        return result

    def _run_on_host(self, func, args, kwargs):
        name, given = func.overloadpacket.__name__, [each for each in tree_leaves(args) if torch.is_tensor(each)]
        untouched = [each.untyped_storage() in self._untouched for each in given]
        if func.is_view or not (any(untouched) or name in _FILLING) or any(each.is_meta for each in given):
            result = func(*args, **kwargs)
        elif func._schema.is_mutable:
            return args[0] if func._schema.returns else None
        elif func is aten._local_scalar_dense.default:
            return torch.ones((), dtype=args[0].dtype).item()
        else:
            result = self._without_work(func, args, kwargs, any(untouched))
        for each in tree_leaves(result):
            if type(each) is torch.Tensor and each.is_cpu and not self.host_memory.knows(each):
                self.host_memory.track(each.untyped_storage(), lambda: "scratch")
                if _is_large(each) and name != "lift_fresh":
                    self._untouched.add(each.untyped_storage())
        return result

    def _without_work(self, func, args, kwargs, has_no_values):
        if kwargs.get("device", torch.device("cpu")).type == "meta":
            return func(*args, **kwargs)
        key = "host", func, _described(args), _described(tuple(kwargs.items()))
        if key not in self._layouts:
            shapes = tree_map_only(torch.Tensor, lambda each: each.to("meta"), args)
            self._layouts[key] = func(*shapes, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        if not has_no_values and not _is_large(self._layouts[key]):
            return func(*args, **kwargs)

        def allocate(meta):
            result = torch.empty_like(meta, device="cpu")
            return result if result.nbytes > _MOST_FILLED_BYTES else _fetch(result, is_gradient=True)

        return tree_map_only(torch.Tensor, allocate, self._layouts[key])

    def _wrap(self, meta):
        fake = torch.Tensor._make_subclass(FakeTensor, meta, dispatch_device=True, device_for_backend_keys=self.device)
        vars(fake).update(self._attributes)
        return fake

    def _kind_now(self):
        if _called_from("fsdp/uploads"):
            return "kept weights"
        return "gathered layers" if _called_from("_fully_shard") else self.kind


def _rows_of(tensor):
    return unseen_rows(tensor) if isinstance(tensor, DTensor) else tensor


def _called_from(folder):
    frame = sys._getframe()
    while frame and folder not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame is not None


def _described(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return float if type(value) is float else value  # no shape depends on one


def _are_the_same(one, other):
    if not torch.is_tensor(other) or one.untyped_storage() is not other.untyped_storage():
        return False
    return (one.storage_offset(), _described(one)) == (other.storage_offset(), _described(other))


def _is_large(tensor):
    return tensor.dtype in _OF_A_MODEL and tensor.untyped_storage().nbytes() > _MOST_FILLED_BYTES


def _fetch(host, is_gradient=False):
    """Numbers come back as zeros. But a gradient's rows are full, except the first: an embedding has unused ones."""
    if host.dtype == torch.bool or _called_from(f"optimizer/idle_weights/{'' if is_gradient else 'bit_tables'}"):
        host.fill_(1 << 20).view(-1)[:1] = 0
    elif host.nbytes <= _MOST_FILLED_BYTES:
        host.zero_()
    return host


def _autocast(function, casts):
    """As torch does, it keeps what it has made of an fp32 weight, until the outermost context ends."""

    def narrow(value):
        if not torch.is_tensor(value) or value.dtype != torch.float32:
            return value
        if not (value.is_leaf and value.requires_grad and torch.is_autocast_cache_enabled()):
            return value.bfloat16()
        if id(value) not in casts:
            casts[id(value)] = value, value.bfloat16()
        return casts[id(value)][1]

    def cast(*args, **options):
        return function(*(map(narrow, args) if torch.is_autocast_enabled("gpu") else args), **options)

    return cast


def _flash_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """What torch chooses on CUDA. On other devices it would keep the whole matrix of scores."""
    assert attn_mask is None
    return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]


class _Stream:
    """Or an event."""

    def __init__(self, *args, **options):
        pass

    def record_event(self, *args):
        return self

    wait_stream = wait_event = record = wait = record_event


class _Driver(SimpleNamespace):
    """In place of `torch.cuda`."""

    def __init__(self, gpu):
        super().__init__(Stream=_Stream, Event=_Stream, current_stream=_Stream, stream=nullcontext, device=nullcontext)
        self.synchronize = lambda device=None: gpu.counts.update(waits=1)
        self.max_memory_allocated = lambda device: gpu.memory.most
        self.is_available = self.is_initialized = self.device_count = lambda: 1
        self.current_device = self._is_in_bad_fork = self.manual_seed_all = self.set_device = lambda *args: 0
        self.get_rng_state = self.set_rng_state = lambda *args: torch.zeros(1, dtype=torch.uint8)
        self.get_amp_supported_dtype = lambda: [torch.bfloat16]
