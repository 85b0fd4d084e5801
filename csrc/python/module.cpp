// fused_rope._C. fused_rope/_C.pyi describes what it exports.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "python/arguments.h"
#include "python/devices.h"

namespace rope::python {
namespace {

bool any_requires_grad(std::initializer_list<py::handle> tensors) {
  return std::any_of(tensors.begin(), tensors.end(),
                     [](py::handle t) { return t && !t.is_none() && requires_grad(t); });
}

py::handle item(py::handle tuple, Py_ssize_t i) {
  return i < PyTuple_GET_SIZE(tuple.ptr()) ? PyTuple_GET_ITEM(tuple.ptr(), i) : nullptr;
}

// Makes an output for input `i`, and adds the two to the operands unless they are empty.
py::object add_operand(Call& call, int i, py::handle input) {
  const View& in = call.xs[i];
  const bool inplace = call.params.inplace;
  py::object output =
      inplace ? py::reinterpret_borrow<py::object>(input) : python::call(torch.empty_like, input);
  if (in.numel == 0) return output;
  const View out = inplace ? in : View::of_output(output);
  if (!inplace && out.device.device_type == kDLCPU) {
    cpu::advise_fresh_output(out.data, out.numel * size_of(call.params.dtype));
  }
  call.params.operands[call.params.operand_count++] = {in.data, out.data, call.layout.strides(in),
                                                       call.layout.strides(out),
                                                       in.shape[call.layout.head]};
  return output;
}

// Does for an in-place write what torch's own operators do.
void record_write(const Call& call, py::handle xs) {
  py::list written;
  for (int i = 0; i < call.count; ++i) {
    if (item(xs, i).is_none()) continue;
    require(python::call(torch.is_inference, item(xs, i)).ptr() == Py_False ||
                is_true(torch.is_inference_mode_enabled),
            "in place on an inference tensor outside inference mode");
    written.append(item(xs, i));
  }
  python::call(torch.increment_version, written);
}

py::object rope(py::handle xs, py::handle options, bool inplace, bool below_autograd) {
  const Options o = Options::of(options);
  Call call(xs, o, inplace);
  require_kernels(call.device);
  if (!below_autograd && is_true(torch.is_grad_enabled)) {
    require(!any_requires_grad({o.cos, o.sin, o.inv_freq}), "the angles need a gradient");
    if (any_requires_grad({item(xs, 0), item(xs, 1), item(xs, 2)})) return py::none();
  }
  py::tuple ys(call.count);
  for (int i = 0; i < call.count; ++i) {
    py::object y = item(xs, i).is_none() ? py::none() : add_operand(call, i, item(xs, i));
    PyTuple_SET_ITEM(ys.ptr(), i, y.release().ptr());
  }
  call.check_positions(!is_gpu(call.device));
  if (inplace) record_write(call, xs);
  const Params& p = call.params;
  if (p.operand_count > 0 && (p.pairs > 0 || !inplace)) {
    run_on(
        call.device, p, [&](int threads) { cpu::rope(p, threads); },
        [&](const gpu::Device& device, void* stream) { gpu::rope(p, device, stream); });
  }
  return std::move(ys);
}

// Turns a refusal into a returned reason.
template <class... Arguments>
auto or_reason(py::object (*function)(Arguments...)) {
  return [function](Arguments... arguments) -> py::object {
    try {
      return function(arguments...);
    } catch (const Declined& declined) {
      return py::str(declined.reason);
    }
  };
}

py::object device_problem(py::handle tensor) {
  require_kernels(View::of_output(tensor).device);
  return py::none();
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  torch.load();
  module.def("rope", or_reason(rope));
  module.def("device_problem", or_reason(device_problem));
  module.def("instruction_sets", cpu::instruction_sets);
  module.def("select_instruction_set", cpu::select_instruction_set);
  module.attr("threaded") = cpu::kThreaded;
  module.attr("gpu_platform") = py::cast(gpu::kPlatform);
  module.attr("gpu_architectures") = gpu::kArchitectures;
}

}  // namespace rope::python
