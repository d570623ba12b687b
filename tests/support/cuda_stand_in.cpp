// A "cuda" device for the CPU build of torch, for tests without a GPU. stand_in.py builds and loads it.
// Device pointers lie in unreadable memory, so code that touches one from the host crashes.
// It reports copies, and knows nothing of streams, pinning or NCCL.
#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>
#include <torch/library.h>

extern "C" {
// Is told of each copy between host and device.
void (*on_copy)(bool to_host, bool non_blocking, bool host_is_dense, long host_address, long bytes);
long allocated_bytes;
}

namespace {
using std::optional;

char* arena(int protection) {
  return static_cast<char*>(mmap(nullptr, 8ul << 30, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}
char* const addresses = arena(PROT_NONE);
char* const contents = arena(PROT_READ | PROT_WRITE);

struct NeverFrees : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    char* start = addresses + allocated_bytes;
    allocated_bytes += (size + 511) / 512 * 512;
    return {start, c10::Device(c10::kCUDA, 0)};
  }
  void copy_data(void*, const void*, size_t) const override {}
} allocator;

c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> guard;
c10::impl::DeviceGuardImplRegistrar registrar(c10::kCUDA, &guard);
const c10::DispatchKeySet keys(c10::DispatchKey::CUDA);

at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  char* start = contents + (tensor.numel() ? static_cast<char*>(tensor.data_ptr()) - addresses : 0);
  auto view = at::from_blob(start, tensor.sizes(), tensor.strides(), tensor.options().device(at::kCPU));
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

at::Tensor make_empty(at::IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device>,
                      optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, keys, c10::dtype_or_default(dtype), format);
}

at::Tensor make_strided(at::IntArrayRef sizes, at::IntArrayRef strides, optional<at::ScalarType> dtype,
                        optional<at::Layout>, optional<at::Device>, optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, keys, c10::dtype_or_default(dtype));
}

at::Tensor& counted_copy(at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  if (target.is_cpu() != source.is_cpu()) {
    const at::Tensor& host = target.is_cpu() ? target : source;
    long address = reinterpret_cast<long>(host.data_ptr());
    if (on_copy) on_copy(target.is_cpu(), non_blocking, host.is_contiguous(), address, host.nbytes());
  }
  on_host(target).copy_(on_host(source));
  return target;
}

at::Tensor copy_back(const at::Tensor& source, const at::Tensor& target) {
  on_host(target).copy_(on_host(source));
  return target;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) { at::native::cpu_fallback(op, stack); }
}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", make_empty);
  library.impl("empty_strided", make_strided);
  library.impl("copy_", counted_copy);
  library.impl("_copy_from_and_resize", copy_back);
  library.impl("view", at::native::view);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>()); }
