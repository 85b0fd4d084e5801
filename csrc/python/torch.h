// All that the extension knows of torch. It reads tensors through DLPack's exchange API and calls
// the rest through Python, so one binary serves every torch release and the build needs none.
#pragma once

#include <dlfcn.h>
#include <dlpack.h>
#include <pybind11/pybind11.h>

#include <algorithm>

namespace rope::python {

namespace py = pybind11;

// The kernels cannot take these arguments as they are. Python then finds the error to raise, or
// the route that can.
struct Declined {
  const char* reason;
};

inline void require(bool condition, const char* reason) {
  if (!condition) throw Declined{reason};
}

inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object call(py::handle function, py::handle argument) {
  return checked(PyObject_CallOneArg(function.ptr(), argument.ptr()));
}

template <class Make>
py::tuple tuple_of(int count, Make make) {
  py::tuple items(count);
  for (int i = 0; i < count; ++i) PyTuple_SET_ITEM(items.ptr(), i, make(i).release().ptr());
  return items;
}

inline bool is_true(py::handle function) {
  return checked(PyObject_CallNoArgs(function.ptr())).ptr() == Py_True;
}

// Looked up once, when the extension is imported, and never released.
struct Torch {
  const DLPackExchangeAPI* exchange;
  py::handle module, tensor, parameter, empty_like, is_neg, is_inference, requires_grad,
      is_grad_enabled, is_inference_mode_enabled, get_num_threads, increment_version;

  void load() {
    const auto keep = [](py::object object) { return object.release(); };
    module = keep(py::module_::import("torch"));
    tensor = keep(module.attr("Tensor"));
    const py::object capsule = py::getattr(tensor, "__dlpack_c_exchange_api__", py::none());
    if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
      throw py::import_error("fused_rope needs torch 2.11 or later");
    }
    auto* header = static_cast<DLPackExchangeAPIHeader*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
    if (!header) throw py::import_error("this torch has another major DLPack: rebuild fused_rope");
    exchange = reinterpret_cast<const DLPackExchangeAPI*>(header);
    parameter = keep(module.attr("nn").attr("Parameter"));
    empty_like = keep(module.attr("empty_like"));
    is_neg = keep(tensor.attr("is_neg"));
    is_inference = keep(tensor.attr("is_inference"));
    requires_grad = PyUnicode_InternFromString("requires_grad");
    is_grad_enabled = keep(module.attr("is_grad_enabled"));
    is_inference_mode_enabled = keep(module.attr("is_inference_mode_enabled"));
    get_num_threads = keep(module.attr("get_num_threads"));
    increment_version = keep(module.attr("autograd").attr("graph").attr("increment_version"));
  }
};

inline Torch torch;

// Sets `function` to what torch's own code calls by that name, or to null. Like the dynamic linker,
// it looks among the libraries that the whole process shares, and then among those that torch
// needs.
template <class Function>
void bind_as_torch_does(Function*& function, const char* name) {
  static void* const library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  void* address = dlsym(RTLD_DEFAULT, name);
  if (!address && library) address = dlsym(library, name);
  function = reinterpret_cast<Function*>(address);
}

// A tensor of rank 4 or less, with memory that a kernel may use.
struct View {
  // A tensor with no memory has its storage offset for an address. Only an address below this many
  // bytes could be one, so only then is torch asked.
  static constexpr uintptr_t kLargestOffset = uintptr_t{1} << 40;

  char* data;
  DLDevice device;
  DLDataType dtype;
  int rank;
  int64_t numel;
  int64_t shape[4], strides[4];  // the stride of an axis of size 1 is 0

  bool has_dtype(int code, int bits) const {
    return dtype.code == code && dtype.bits == bits && dtype.lanes == 1;
  }

  bool is_on(DLDevice other) const {
    return device.device_type == other.device_type && device.device_id == other.device_id;
  }

  bool is_expanded() const {
    for (int i = 0; i < rank; ++i) {
      if (strides[i] == 0 && shape[i] > 1) return numel > 0;
    }
    return false;
  }

  // For a tensor that torch has just made for us.
  static View of_output(py::handle tensor) {
    DLTensor t;
    if (torch.exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &t) != 0) {
      PyErr_Clear();
      throw Declined{"a tensor has no plain memory"};
    }
    require(t.ndim <= 4, "a tensor has more than four axes");
    View view{static_cast<char*>(t.data), t.device, t.dtype, t.ndim, 1, {}, {}};
    if (view.data) view.data += t.byte_offset;
    for (int i = 0; i < t.ndim; ++i) {
      view.shape[i] = t.shape[i];
      view.strides[i] = t.shape[i] > 1 ? t.strides[i] : 0;
      view.numel = int64_t(uint64_t(view.numel) * uint64_t(t.shape[i]));
    }
    return view;
  }

  // The exchange API also succeeds for lazily negated views, and for zero tensors and freed
  // storage, whose address is then just their storage offset.
  static View of(py::handle tensor) {
    const py::handle type = reinterpret_cast<PyObject*>(Py_TYPE(tensor.ptr()));
    require(type.is(torch.tensor) || type.is(torch.parameter), "not a plain tensor");
    const View view = of_output(tensor);
    require(call(torch.is_neg, tensor).ptr() == Py_False, "a tensor is lazily negated");
    const uintptr_t element = std::max(view.dtype.bits / 8, 1);
    const uintptr_t address = reinterpret_cast<uintptr_t>(view.data);
    require((address & (element - 1)) == 0, "an element is misaligned");
    if (view.numel > 0 && address < kLargestOffset) {
      const auto offset = tensor.attr("storage_offset")().cast<uintptr_t>();
      require(address != offset * element, "a tensor has no memory");
    }
    return view;
  }
};

// Null handles and None count as absent, here and below. A scale may be a number.
inline bool any_requires_grad(std::initializer_list<py::handle> tensors) {
  return std::any_of(tensors.begin(), tensors.end(), [](py::handle t) {
    return t && !t.is_none() && !PyFloat_Check(t.ptr()) && !PyLong_CheckExact(t.ptr()) &&
           checked(PyObject_GetAttr(t.ptr(), torch.requires_grad.ptr())).ptr() == Py_True;
  });
}

// Does what torch's own operators do before they write to a tensor.
inline void record_write(std::initializer_list<py::handle> tensors) {
  py::list written;
  for (py::handle tensor : tensors) {
    if (!tensor || tensor.is_none()) continue;
    require(call(torch.is_inference, tensor).ptr() == Py_False ||
                is_true(torch.is_inference_mode_enabled),
            "a write to an inference tensor outside inference mode");
    written.append(tensor);
  }
  call(torch.increment_version, written);
}

}  // namespace rope::python
