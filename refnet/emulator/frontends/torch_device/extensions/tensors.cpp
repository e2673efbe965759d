// A tensor on the card is really a CPU tensor. This makes it tell an extension that it is on CUDA.
//
// PyTorch's headers define these methods inline. An extension is compiled with no inlining, so it
// calls them, and the linker prefers an ordinary definition to an inline one. `options()`, `cuda()`
// and the rest are written in terms of them. To define them again, this file declares the classes
// itself, with the same names and layout. PyTorch's own library is unaffected.
#include <ATen/core/DeprecatedTypePropertiesRegistry.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/UndefinedTensorImpl.h>
#include <c10/util/ScopeExit.h>

extern "C" long refnetIsOnCard(const c10::StorageImpl* storage);
extern "C" void refnetCopyingToHost(int is_copying);

namespace at {

using std::nullopt, std::optional;

struct TensorBase {
    c10::intrusive_ptr<TensorImpl, UndefinedTensorImpl> impl;
    bool is_cuda() const;
    bool is_cpu() const;
    Device device() const;
    DeviceIndex get_device() const;
};

struct Tensor : TensorBase {
    DeprecatedTypeProperties& type() const;
};

bool TensorBase::is_cuda() const {
    return impl->has_storage() && refnetIsOnCard(impl->unsafe_storage().unsafeGetStorageImpl());
}

bool TensorBase::is_cpu() const { return impl->is_cpu() && !is_cuda(); }
Device TensorBase::device() const { return is_cuda() ? Device(kCUDA, 0) : impl->device(); }
DeviceIndex TensorBase::get_device() const { return device().index(); }

DeprecatedTypeProperties& Tensor::type() const {
    Backend real = dispatchKeyToBackend(legacyExtractDispatchKey(impl->key_set()));
    return globalDeprecatedTypePropertiesRegistry().getDeprecatedTypeProperties(
        is_cuda() ? Backend::CUDA : real, impl->dtype().toScalarType());
}

// `Tensor::to` calls these. PyTorch's own would take the card and the host to be the same device.
namespace _ops {

using Format = optional<MemoryFormat>;

struct _to_copy {
    static Tensor call(const Tensor&, optional<ScalarType>, optional<Layout>, optional<Device>,
                       optional<bool>, bool, Format);
};
struct to_dtype {
    static Tensor call(const Tensor&, ScalarType, bool, bool, Format);
};
struct to_dtype_layout {
    static Tensor call(const Tensor&, optional<ScalarType>, optional<Layout>, optional<Device>,
                       optional<bool>, bool, bool, Format);
};
struct to_device {
    static Tensor call(const Tensor&, Device, ScalarType, bool, bool, Format);
};
struct to_other {
    static Tensor call(const Tensor&, const Tensor&, bool, bool, Format);
};

Tensor to_dtype_layout::call(const Tensor& self, optional<ScalarType> dtype,
                             optional<Layout> layout, optional<Device> device, optional<bool> pin,
                             bool non_blocking, bool copy, Format format) {
    Device target = device.value_or(self.device());
    if (target.type() == self.device().type()) {
        ScalarType type = dtype.value_or(self.impl->dtype().toScalarType());
        return to_dtype::call(self, type, non_blocking, copy, format);
    }
    refnetCopyingToHost(target.is_cpu());
    auto afterwards = c10::make_scope_exit([] { refnetCopyingToHost(false); });
    return _to_copy::call(self, dtype, layout, target, pin, non_blocking, format);
}

Tensor to_device::call(const Tensor& self, Device device, ScalarType dtype, bool non_blocking,
                       bool copy, Format format) {
    return to_dtype_layout::call(self, dtype, nullopt, device, nullopt, non_blocking, copy, format);
}

Tensor to_other::call(const Tensor& self, const Tensor& other, bool non_blocking, bool copy,
                      Format format) {
    ScalarType dtype = other.impl->dtype().toScalarType();
    return to_device::call(self, other.device(), dtype, non_blocking, copy, format);
}

}  // namespace _ops
}  // namespace at
