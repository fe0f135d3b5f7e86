// The extension module. It runs each op without the GIL, or adds it to the recording being made.
#include <pybind11/pybind11.h>

#include <memory>
#include <string>
#include <system_error>

#include "casters.h"
#include "group.h"
#include "instruction_sets.h"
#include "pool.h"
#include "recording.h"
#include "rows.h"

namespace py = pybind11;

namespace shardline {
namespace {

const Kernels* kernels = nullptr;
thread_local Recording* recording = nullptr;

// Not gil_scoped_release: Python ends a daemon thread that asks for the GIL during shutdown by
// unwinding it, and unwinding out of a destructor aborts the process.
template <class Op>
void without_gil(const Op& op) {
  std::exception_ptr error;
  PyThreadState* const state = PyEval_SaveThread();
  try {
    op();
  } catch (...) {
    error = std::current_exception();
  }
  PyEval_RestoreThread(state);
  if (error) std::rethrow_exception(error);
}

template <class Op, class... Operands>
void issue(Op op, Operands... operands) {
  if (recording) return recording->add(op, operands...);
  without_gil([&] { op(operands...); });
}

template <class... Operands>
auto issuer_of(void (*Kernels::*op)(Operands...)) {
  return [op](Operands... operands) { issue(kernels->*op, operands...); };
}

template <class... Operands>
auto issuer_of(void (*op)(Operands...)) {
  return [op](Operands... operands) { issue(op, operands...); };
}

const Matmuls<IntegerMatrix>& matmuls_of(const IntegerMatrix&) { return kernels->integers; }

const Matmuls<Matrix>& matmuls_of(const Matrix& weight) {
  return weight.dtype == Dtype::kBfloat16Pairs ? kernels->pairs : kernels->floats;
}

template <class Weight>
void define_matmuls(py::module_& module) {
  module.def("linear", [](Rows x, Weight weight, Array<float> bias, Rows out) {
    issue(matmuls_of(weight).linear, x, weight, bias, out);
  });
  module.def("grouped_linear", [](Rows x, Weight weights, Groups groups, Rows out, bool add) {
    issue(matmuls_of(weights).grouped_linear, x, weights, groups, out, add);
  });
}

void refuse_while_recording(const char* what) {
  if (recording) throw std::runtime_error(std::string("a recording cannot hold ") + what);
}

Recording record(const py::function& step, Index tokens) {
  if (recording) throw std::runtime_error("a recording is already being made");
  Recording result(tokens);
  struct Stop {
    ~Stop() { recording = nullptr; }
  } stop;
  recording = &result;
  step();
  return result;
}

void replay(const Recording& recorded, Index tokens) {
  refuse_while_recording("a replay");
  without_gil([&] { recorded.replay(tokens); });
}

py::list instruction_set_names() {
  py::list names;
  for (const Kernels& set : instruction_sets()) names.append(set.name);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const Kernels& set : instruction_sets()) {
    if (name != set.name) continue;
    kernels = &set;
    return;
  }
  throw py::value_error("this processor cannot run '" + name + "'; choose from " +
                        std::string(py::str(instruction_set_names())));
}

void translate(std::exception_ptr error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const GroupBroken& broken) {
    PyErr_SetString(PyExc_ConnectionError, broken.what());
  } catch (const std::system_error& failed) {
    PyErr_SetObject(PyExc_OSError, py::make_tuple(failed.code().value(), failed.what()).ptr());
  }
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  kernels = &instruction_sets().front();
  py::register_local_exception_translator(translate);

  module.def("instruction_sets", instruction_set_names);
  module.def("instruction_set", [] { return kernels->name; });
  module.def("use_instruction_set", use_instruction_set, py::arg("name"));
  module.def("panel_width", [] { return kernels->panel_width; });
  module.def("multiplies_pairs", [] { return kernels->pairs.linear != nullptr; });
  module.def("set_threads", [](Index n) { without_gil([n] { set_threads(n); }); }, py::arg("n"));
  module.def("ticks", ticks);

  module.def("fill", [](Matrix matrix, Index index, Index first_output, Index outputs, Strided rows,
                        Strided scales) {
    refuse_while_recording("fill");
    without_gil([&] { kernels->fill(matrix, index, first_output, outputs, rows, scales); });
  });
  module.def("expand_chunks", issuer_of(&expand_chunks));
  module.def("commit", issuer_of(&commit));
  module.def("fill_integers", issuer_of(&Kernels::fill_integers));
  module.def("quantize", issuer_of(&Kernels::quantize));
  define_matmuls<Matrix>(module);
  define_matmuls<IntegerMatrix>(module);
  module.def("topk_softmax", issuer_of(&Kernels::topk_softmax));
  module.def("topk_sigmoid", issuer_of(&Kernels::topk_sigmoid));
  module.def("group", issuer_of(&Kernels::group));
  module.def("combine", issuer_of(&Kernels::combine));
  module.def("embed", issuer_of(&Kernels::embed));
  module.def("embed", issuer_of(&Kernels::embed_integers));
  module.def("add", issuer_of(&Kernels::add));
  module.def("soft_cap", issuer_of(&Kernels::soft_cap));
  module.def("norm_heads", issuer_of(&Kernels::norm_heads));
  module.def("rms_norm", issuer_of(&Kernels::rms_norm));
  module.def("layer_norm", issuer_of(&Kernels::layer_norm));
  module.def("activate", issuer_of(&Kernels::activate));
  module.def("clamped_swiglu", issuer_of(&Kernels::clamped_swiglu));
  module.def("rotate", issuer_of(&Kernels::rotate));
  module.def("rotate_and_cache", issuer_of(&Kernels::rotate_and_cache));
  module.def("paged_attention", issuer_of(&Kernels::paged_attention));
  module.def("cache_latents", issuer_of(&Kernels::cache_latents));
  module.def("latent_attention", issuer_of(&Kernels::latent_attention));
  module.def("causal_conv", issuer_of(&Kernels::causal_conv));
  module.def("gated_delta_rule", issuer_of(&Kernels::gated_delta_rule));
  module.def("sample", issuer_of(&Kernels::sample));

  py::class_<Recording>(module, "Recording").def(py::init(&record)).def("replay", replay);

  using Shared = std::shared_ptr<Group>;
  py::class_<Group, Shared>(module, "Group")
      .def(py::init<int, Index, Index, double>())
      .def_static("bytes_needed", Group::bytes_needed)
      .def("all_reduce",
           [](Shared group, Array<float> x, Count count) {
             issue([=](Count some) { group->all_reduce(x.data, some.value); }, count);
           })
      .def("all_gather",
           [](Shared group, Rows x, Rows out) {
             issue([=](Rows own, Rows all) { group->all_gather(own, all); }, x, out);
           })
      .def("waited", &Group::waited)
      .def("blocked", &Group::blocked)
      .def("abort", &Group::abort);
}

}  // namespace shardline
