// Four devices whose memory is host memory and whose kernels are the CPU's. See stand_in.py.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>
#include <cstring>
#include <map>
#include <mutex>

namespace {
using at::Tensor;
using c10::Device;
using c10::Stream;
constexpr auto NPU = c10::DeviceType::PrivateUse1;
constexpr int COUNT = 4;
thread_local c10::DeviceIndex current = 0;

// Work is done when a call returns, so streams and events have nothing to do.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return NPU; }
  Device getDevice() const override { return {NPU, current}; }
  void uncheckedSetDevice(Device d) const noexcept override { if (d.has_index()) current = d.index(); }
  void setDevice(Device d) const override {
    TORCH_CHECK(d.index() < COUNT, "no such npu: ", d);
    uncheckedSetDevice(d);
  }
  Device exchangeDevice(Device d) const override { auto old = getDevice(); setDevice(d); return old; }
  Stream getStream(Device d) const override { return Stream(Stream::DEFAULT, d); }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream getNewStream(Device d, int) const override { return getStream(d); }
  Stream exchangeStream(Stream s) const override { return s; }
  c10::DeviceIndex deviceCount() const noexcept override { return COUNT; }
  void record(void**, const Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const c10::DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

// Allocations of one kind, by their starts and sizes.
struct Spans {
  std::mutex lock;
  std::map<const char*, size_t> sizes;
  void* allocate(size_t n) {
    void* p = c10::alloc_cpu(n);
    std::lock_guard<std::mutex> guard(lock);
    sizes[static_cast<char*>(p)] = n;
    return p;
  }
  void release(void* p) {
    std::lock_guard<std::mutex> guard(lock);
    sizes.erase(static_cast<char*>(p));
    c10::free_cpu(p);
  }
  bool hold(const void* p) {
    std::lock_guard<std::mutex> guard(lock);
    auto after = sizes.upper_bound(static_cast<const char*>(p));
    return after != sizes.begin() && p < std::prev(after)->first + std::prev(after)->second;
  }
};
auto &on_device = *new Spans, &pinned_by_torch = *new Spans;  // never freed, since tensors outlive static objects

struct Memory final : c10::Allocator {
  c10::DataPtr allocate(size_t n) override {
    void* p = n ? on_device.allocate(n) : nullptr;
    if (p) std::memset(p, 0xff, n);  // torch.empty gives NaN, so reading unwritten memory shows
    return {p, p, [](void* p) { on_device.release(p); }, Device(NPU, current)};
  }
  void copy_data(void* to, const void* from, size_t n) const override { default_copy_data(to, from, n); }
} memory;

// Only pinned host memory can be copied within a graph.
struct Pinned final : c10::Allocator {
  c10::DataPtr allocate(size_t n) override {
    void* p = pinned_by_torch.allocate(n + 1);
    return {p, p, [](void* p) { pinned_by_torch.release(p); }, Device(c10::DeviceType::CPU)};
  }
  void copy_data(void* to, const void* from, size_t n) const override { default_copy_data(to, from, n); }
} pinned;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
  bool isPinnedPtr(const void* p) const override { return pinned_by_torch.hold(p); }
};
const bool registered = (c10::SetAllocator(NPU, &memory), at::RegisterPrivateUse1HooksInterface(new Hooks), true);
const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &memory, KEYS, c10::dtype_or_default(dtype), format);
}
Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &memory, KEYS, c10::dtype_or_default(dtype));
}
Tensor host(const Tensor& t) {
  return t.is_cpu() ? t : at::from_blob(t.data_ptr(), t.sizes(), t.strides(), at::TensorOptions(t.scalar_type()));
}
const Tensor& resize(const Tensor& t, c10::IntArrayRef size, std::optional<at::MemoryFormat>) {
  if (t.sizes() == size) return t;
  auto* impl = t.unsafeGetTensorImpl();
  impl->set_sizes_contiguous(size);
  size_t need = (t.numel() + t.storage_offset()) * t.element_size(), have = t.storage().nbytes();
  if (need > have) {
    c10::DeviceGuard guard(t.device());
    auto fresh = memory.allocate(need);
    if (have) std::memcpy(fresh.get(), t.storage().data(), have);
    t.storage().set_data_ptr_noswap(std::move(fresh));
    t.storage().set_nbytes(need);
  }
  return t;
}
Tensor copy_from(const Tensor& from, const Tensor& to, bool) {
  if (to.numel()) host(to).copy_(host(from));
  return to;
}
Tensor copy_resize(const Tensor& from, const Tensor& to) { to.resize_(from.sizes()); return copy_from(from, to, false); }
Tensor& set_storage(Tensor& t, c10::Storage s, int64_t offset, c10::IntArrayRef size, c10::IntArrayRef stride) {
  t.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(s));
  if (stride.data()) t.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride);
  else t.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  t.unsafeGetTensorImpl()->set_storage_offset(offset);
  return t;
}

// Runs an operator on the CPU, after refusing tensors from different devices as a real back end does.
void checked(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  std::optional<Device> seen;
  auto visit = [&](const c10::IValue& v, bool host_ok) {
    if (!v.isTensor() || !v.toTensor().defined()) return;
    const auto& t = v.toTensor();
    if (t.is_cpu() && (host_ok || t.dim() == 0)) return;
    TORCH_CHECK(!seen || *seen == t.device(), name, ": expected all tensors on the same device, found ", *seen,
                " and ", t.device());
    seen = t.device();
  };
  bool indexing = name == "aten::index" || name == "aten::_index_put_impl_";
  for (auto& v : torch::jit::last(stack, op.schema().arguments().size())) {
    if (v.isList()) for (auto& item : v.toListRef()) visit(item, indexing);
    else visit(v, false);
  }
  at::native::cpu_fallback(op, stack);
  for (size_t i = stack->size() - op.schema().returns().size(); seen && i < stack->size(); ++i)
    if (auto& v = (*stack)[i]; v.isTensor() && v.toTensor().defined() && v.toTensor().device() != *seen)
      v = v.toTensor().to(*seen);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&checked>()); }
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_resize);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  for (auto op : {"convolution", "convolution_backward", "native_layer_norm"})
    m.impl(op, torch::CppFunction::makeFromBoxedFunction<&checked>());
}
}  // namespace

extern "C" bool is_device_memory(const void* p) { return on_device.hold(p); }
