// Gives a CPU build of torch one CUDA device. Its tensors report cuda:0 but live in the host's memory, and each
// operator runs its CPU kernel. Waits for the device, and uses on an unrecorded stream, go to a Python callback.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

using namespace c10;
using at::Tensor;

namespace {

const Device GPU(kCUDA, 0);
// An allocation keeps its streams as the bits of one word, and the default stream is 0.
constexpr StreamId SIDE_STREAMS = 62;

void (*report)(const char* kind, const char* operation) = nullptr;
thread_local StreamId current_stream = 0;
StreamId streams_made = 0;

Stream stream_of(StreamId id) { return Stream(Stream::UNSAFE, GPU, id); }
Stream new_stream() { return stream_of(streams_made++ % SIDE_STREAMS + 1); }

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return stream_of(current_stream); }
  Stream getDefaultStream(Device) const override { return stream_of(0); }
  Stream getStreamFromGlobalPool(Device, bool) const override { return new_stream(); }
  Stream getNewStream(Device, int) const override { return new_stream(); }
  Stream exchangeStream(Stream next) const override { return stream_of(std::exchange(current_stream, next.id())); }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

// Keeps the host's memory alive, and knows the streams that may use it: its own, and those of record_stream.
struct Allocation {
  Storage memory;
  uint64_t streams;
};

void release(void* allocation) { delete static_cast<Allocation*>(allocation); }

Allocation* allocation_of(const Tensor& tensor) {
  return tensor.storage().data_ptr().cast_context<Allocation>(release);
}

DataPtr pointer_to(const Storage& storage, Device device) {
  return {storage.mutable_data(), new Allocation{storage, 1ull << current_stream}, release, device};
}

// The same memory, labelled with another device.
Storage relabelled(const Storage& storage, Device device) {
  return Storage(Storage::use_byte_size_t(), storage.nbytes(), pointer_to(storage, device), GetCPUAllocator(), true);
}

Tensor view_like(const Tensor& tensor, Storage storage) {
  DispatchKeySet keys(storage.device().is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU);
  auto view = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return view;
}

template <class Function>
IValue map_tensors(const IValue& value, Function function) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), function));
  return list;
}

bool is_among(const std::string& name, std::initializer_list<const char*> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

// Pairs the device's tensors in one call with the host's views of the same memory.
class Twins {
 public:
  Storage host_storage(const Storage& storage) {
    for (auto& [device, host] : storages_)
      if (device.is_alias_of(storage)) return host;
    return storages_.emplace_back(storage, relabelled(storage, kCPU)).second;
  }

  Tensor on_host(const Tensor& tensor, bool written) {
    for (auto& pair : tensors_)
      if (pair.device.is_same(tensor)) {
        pair.written |= written;
        return pair.host;
      }
    Tensor host = tensor.is_cuda() ? view_like(tensor, host_storage(tensor.storage())) : tensor;
    tensors_.push_back({tensor, host, written && tensor.is_cuda()});
    return host;
  }

  Tensor on_device(const Tensor& tensor) {
    for (auto& pair : tensors_)
      if (pair.host.is_same(tensor)) return pair.device;
    return view_like(tensor, device_storage(tensor.storage()));
  }

  // A kernel may have resized an argument, or given it another storage.
  void follow_changes() {
    for (auto& [device, host] : storages_)
      if (device.data() != host.data()) {
        device.set_data_ptr_noswap(pointer_to(host, GPU));
        device.set_nbytes(host.nbytes());
      }
    for (auto& [device, host, written] : tensors_) {
      if (!written) continue;
      bool same_shape = device.sizes() == host.sizes() && device.strides() == host.strides();
      if (same_shape && device.const_data_ptr() == host.const_data_ptr()) continue;
      device.unsafeGetTensorImpl()->set_storage_keep_dtype(device_storage(host.storage()));
      device.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
  }

 private:
  struct Pair {
    Tensor device;
    Tensor host;
    bool written;
  };

  Storage device_storage(const Storage& storage) {
    for (auto& [device, host] : storages_)
      if (host.is_alias_of(storage)) return device;
    return relabelled(storage, GPU);
  }

  std::vector<std::pair<Storage, Storage>> storages_;
  std::vector<Pair> tensors_;
};

// Whether CUDA's kernel makes the host wait: to read a value, to size its result, or to finish a copy.
bool makes_host_wait(const std::string& name, const IValue* arguments) {
  if (name == "aten::copy_") {
    const Tensor& target = arguments[0].toTensor();
    bool non_blocking = arguments[2].toBool();
    return target.is_cuda() != arguments[1].toTensor().is_cuda() && !non_blocking && target.numel();
  }
  if (name == "aten::repeat_interleave") return arguments[1].isNone();
  return is_among(name, {"aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::_unique2",
                         "aten::equal", "aten::bincount", "aten::unique_consecutive", "aten::unique_dim"});
}

void run_on_host(const OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  size_t count = schema.arguments().size();
  IValue* arguments = stack->data() + stack->size() - count;
  if (name == "aten::record_stream") {
    if (auto* allocation = allocation_of(arguments[0].toTensor()))
      allocation->streams |= 1ull << arguments[1].toStream().id();
    return torch::jit::drop(*stack, count);
  }
  if (makes_host_wait(name, arguments)) report("wait", name.c_str());

  bool indexing = is_among(name, {"aten::index", "aten::_index_put_impl_"});
  bool makes_view = count && schema.arguments()[0].alias_info() && !schema.arguments()[0].alias_info()->isWrite();
  Twins twins;
  for (size_t i = 0; i < count; i++) {
    const auto& argument = schema.arguments()[i];
    bool written = argument.alias_info() && argument.alias_info()->isWrite();
    bool is_index = indexing && i == 1;
    auto checked_on_host = [&](const Tensor& tensor) {
      // A mask goes through nonzero, and ATen moves indices and values from the host with a blocking copy.
      if ((is_index && tensor.scalar_type() == kBool) || (indexing && !tensor.is_cuda())) report("wait", name.c_str());
      if (tensor.is_cuda()) {
        auto* allocation = allocation_of(tensor);
        if (allocation && !makes_view && tensor.numel() && !(allocation->streams >> current_stream & 1))
          report("stream", name.c_str());
      } else {
        bool is_scalar = !tensor.dim() && !written && !is_among(name, {"aten::cat", "aten::stack"});
        TORCH_CHECK(name == "aten::copy_" || is_scalar || is_index,
                    "Expected all tensors to be on the same device, but ", name, " got `", argument.name(),
                    "` on the CPU");
      }
      return twins.on_host(tensor, written);
    };
    if (arguments[i].isDevice()) arguments[i] = Device(kCPU);
    else if (arguments[i].isStorage()) arguments[i] = twins.host_storage(arguments[i].toStorage());
    else arguments[i] = map_tensors(arguments[i], checked_on_host);
  }
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  twins.follow_changes();
  for (size_t i = stack->size() - schema.returns().size(); i < stack->size(); i++)
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& tensor) { return twins.on_device(tensor); });
}

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

extern "C" void install(void (*callback)(const char*, const char*)) {
  report = callback;
  auto& dispatcher = Dispatcher::singleton();
  auto kernel = [] { return KernelFunction::makeFromBoxedFunction<&run_on_host>(); };
  // Never freed, since a registration lasts only as long as its handle.
  auto* handles = new std::vector<RegistrationHandleRAII>;
  handles->push_back(dispatcher.registerFallback(DispatchKey::CUDA, kernel(), "pretend"));
  for (auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    if (op && op->hasSchema() && (op->hasKernelForDispatchKey(DispatchKey::CPU) || name.name == "aten::copy_"))
      handles->push_back(dispatcher.registerImpl(name, DispatchKey::CUDA, kernel(), std::nullopt, nullptr, "pretend"));
  }
}

// Makes a storage on the device a view of one on the host.
extern "C" void share_memory(StorageImpl* host, StorageImpl* device) {
  device->set_data_ptr_noswap(pointer_to(Storage(intrusive_ptr<StorageImpl>::reclaim_copy(host)), GPU));
  device->set_nbytes(host->nbytes());
}
