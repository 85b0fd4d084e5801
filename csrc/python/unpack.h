// Sorts an operator's arguments into the records of a call. A compiled model does that for each of
// its layers, and in Python it would take as long as rotating a token does.
#pragma once

#include <pybind11/stl.h>

#include <variant>
#include <vector>

#include "python/torch.h"

namespace rope::python {

struct Unpacker {
  // The places of two parameters. The field is the first of them, unless that is None.
  using Field = std::pair<size_t, size_t>;
  // None, or the place of the one parameter that is a list of the record's tensors, or its fields.
  using Record = std::variant<std::monostate, size_t, std::vector<Field>>;

  py::tuple names, defaults;  // of the parameters, in order
  std::vector<Record> records;

  py::list operator()(const py::tuple& args, const py::dict& kwargs) const {
    const std::vector<py::handle> values = bind(args, kwargs);
    py::list result(records.size());
    for (size_t i = 0; i < records.size(); ++i) result[i] = fill(records[i], values);
    return result;
  }

 private:
  std::vector<py::handle> bind(const py::tuple& args, const py::dict& kwargs) const {
    std::vector<py::handle> values(names.size());
    size_t used = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      PyObject* given = i < args.size() ? PyTuple_GET_ITEM(args.ptr(), i)
                                        : PyDict_GetItem(kwargs.ptr(), names[i].ptr());
      used += given != nullptr;
      values[i] = given ? given : defaults[i].ptr();
    }
    if (used != args.size() + kwargs.size()) {
      throw py::type_error("the operator was given an argument that its schema does not have");
    }
    return values;
  }

  static py::object fill(const Record& record, const std::vector<py::handle>& values) {
    if (std::holds_alternative<std::monostate>(record)) return py::none();
    if (const size_t* list = std::get_if<size_t>(&record)) {
      return checked(PySequence_Tuple(values.at(*list).ptr()));
    }
    const auto& fields = std::get<std::vector<Field>>(record);
    return tuple_of(int(fields.size()), [&](int i) {
      const py::handle first = values.at(fields[i].first);
      return py::reinterpret_borrow<py::object>(first.is_none() ? values.at(fields[i].second)
                                                                : first);
    });
  }
};

inline py::cpp_function unpacker(py::tuple names, py::tuple defaults,
                                 std::vector<Unpacker::Record> records) {
  return py::cpp_function(Unpacker{names, defaults, std::move(records)});
}

}  // namespace rope::python
