// fused_rope._C. fused_rope/_C.pyi describes what it exports.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <utility>

#include "python/cache_arguments.h"
#include "python/devices.h"
#include "python/unpack.h"

namespace rope::python {
namespace {

// Whether autograd must record the call. Angles that need a gradient are not for the kernels.
bool needs_autograd(const Options& o, std::initializer_list<py::handle> inputs) {
  if (!is_true(torch.is_grad_enabled)) return false;
  require(!any_requires_grad({o.cos, o.sin, o.inv_freq}), "the angles need a gradient");
  return any_requires_grad(inputs);
}

py::object rope(py::handle xs, py::handle options, py::handle out, bool below_autograd) {
  const Options o = fields_of<Options>(options);
  Call call(xs, o);
  call.params.inplace = call.read_outputs(out);
  require_kernels(call.device);
  const py::handle *t = call.tensors, *y = call.outs;
  if (!below_autograd && needs_autograd(o, {t[0], t[1], t[2], y[0], y[1], y[2]})) return py::none();
  py::object ys = tuple_of(call.count, [&](int i) { return call.add_result(i); });
  call.check_positions(!is_gpu(call.device));
  if (y[0]) record_write({y[0], y[1], y[2]});
  if (!call.params.inplace || call.params.pairs > 0) run_on(call.device, call.params, nullptr);
  return ys;
}

// Like `rope` below autograd, except that the last tensor is only copied.
py::object rope_and_copy(py::handle xs, py::handle options, py::handle out) {
  Call call(xs, fields_of<Options>(options));
  call.read_outputs(out);
  require_kernels(call.device);
  require(!out.is_none(), "no outputs");
  Fusion fusion{};
  py::object ys = tuple_of(call.count, [&](int i) {
    Steps& t = fusion.of[call.params.operand_count] = steps_of(call.params, nullptr, 0);
    t.rotated = i < call.count - 1;
    return call.add_result(i);
  });
  call.check_positions(!is_gpu(call.device));
  record_write({call.outs[0], call.outs[1], call.outs[2]});
  run_on(call.device, call.params, &fusion);
  return ys;
}

py::object norm_rope(py::handle xs, py::handle norm, py::handle options, py::handle out,
                     bool below_autograd) {
  const Options o = fields_of<Options>(options);
  FusedCall call(xs, norm, o);
  call.read_outputs(out);
  require_kernels(call.device);
  const py::handle *t = call.tensors, *y = call.outs;
  const py::handle w[] = {call.norm.q_weight, call.norm.k_weight};
  if (!below_autograd && needs_autograd(o, {t[0], t[1], w[0], w[1], y[0], y[1]})) return py::none();
  py::object ys = tuple_of(call.count, [&](int i) { return call.add_fused_result(i); });
  call.check_positions(!is_gpu(call.device));
  if (y[0]) record_write({y[0], y[1]});
  run_on(call.device, call.params, &call.fusion);
  return ys;
}

// Returns the gradients of xs, then for each weight that is not frozen its gradient, or on the CPU
// the rows that add up to it.
py::object norm_rope_backward(py::handle grads, py::handle xs, py::handle norm,
                              std::array<bool, 2> frozen, py::handle options) {
  FusedCall call(xs, norm, fields_of<Options>(options));
  require_kernels(call.device);
  call.read_grads(grads);
  const py::tuple dxs = tuple_of(call.count, [&](int i) { return call.add_fused_result(i); });
  call.check_positions(!is_gpu(call.device));

  const bool on_gpu = is_gpu(call.device);
  const int threads = on_gpu ? 0 : cpu_threads(call.params);
  const char* dtype = on_gpu && call.params.dtype != Dtype::kFloat64 ? "float32" : "float64";
  int operands = 0;
  py::object scratch[2];
  const py::tuple sums = tuple_of(call.count, [&](int i) -> py::object {
    const int operand = call.xs[i].numel > 0 ? operands++ : -1;
    if (!call.tensors[i] || call.norm.weight(i).is_none() || frozen[i]) return py::none();
    const int64_t rows = operand < 0 ? 0
                         : on_gpu    ? gpu::weight_sum_rows(call.params, call.fusion,
                                                            probed(call.device.device_id), operand)
                                     : threads;
    py::object result = call.tensors[i].attr("new_empty")(
        py::make_tuple(rows, call.norm_width(i)), py::arg("dtype") = torch.module.attr(dtype));
    if (operand < 0) return result;
    Steps& t = call.fusion.of[operand];
    t.weight_sums = View::of_output(result).data;
    if (!on_gpu) return result;
    scratch[i] = std::exchange(result, call.norm.weight(i).attr("new_empty")(t.norm_width));
    t.weight_grad = View::of_output(result).data;
    return result;
  });
  run_on(call.device, call.params, &call.fusion, threads);
  return dxs + sums;
}

py::object rope_to_cache(py::handle xs, py::handle norm, py::handle cache, py::handle options,
                         py::handle out, bool below_autograd) {
  const Options o = fields_of<Options>(options);
  CacheCall call(xs, norm, cache, o, out);
  require_kernels(call.device);
  const Cache& c = call.c;
  const py::handle *t = call.tensors, y = call.outs[0];
  require(below_autograd || !needs_autograd(o, {t[0], t[1], c.v, c.q_nope, y, c.k_cache, c.v_cache,
                                                call.norm.q_weight, call.norm.k_weight, c.v_weight,
                                                c.q_scale, c.k_scale, c.v_scale}),
          "an input requires grad");
  if (!is_gpu(call.device)) call.check_destinations();
  record_write({y, c.k_cache, c.v_cache});
  run_on(call.device, call.params, &call.fusion);
  return py::make_tuple(call.result);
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

void tune_gpu(int group_heads, int block_threads, bool overlap) {
  if (group_heads < 0 || group_heads > 1024) throw py::value_error("group_heads is not 0 to 1024");
  if (block_threads != 0 && block_threads != 64 && block_threads != 128 && block_threads != 256) {
    throw py::value_error("block_threads is not 0, 64, 128 or 256");
  }
  gpu::tuning = {group_heads, block_threads, overlap};
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  torch.load();
  // Linking to an OpenMP of our own could start a second pool of threads, to compete with torch's.
  bind_as_torch_does(cpu::openmp.parallel, "GOMP_parallel");
  bind_as_torch_does(cpu::openmp.thread_number, "omp_get_thread_num");
  bind_as_torch_does(cpu::openmp.thread_count, "omp_get_num_threads");
  module.def("rope", or_reason(rope));
  module.def("rope_and_copy", or_reason(rope_and_copy));
  module.def("norm_rope", or_reason(norm_rope));
  module.def("norm_rope_backward", or_reason(norm_rope_backward));
  module.def("rope_to_cache", or_reason(rope_to_cache));
  module.def("device_problem", or_reason(device_problem));
  module.def("unpacker", unpacker);
  module.def("tune_gpu", tune_gpu, py::arg("group_heads") = 0, py::arg("block_threads") = 0,
             py::arg("overlap") = false);
  module.def("instruction_sets", cpu::instruction_sets);
  module.def("select_instruction_set", cpu::select_instruction_set);
  module.attr("fields") = std::vector<std::string>{Options::kNames, Norm::kNames, Cache::kNames};
  module.attr("threaded") = cpu::openmp.parallel != nullptr;
  module.attr("gpu_platform") = py::cast(gpu::kPlatform);
  module.attr("gpu_architectures") = gpu::kArchitectures;
}

}  // namespace rope::python
