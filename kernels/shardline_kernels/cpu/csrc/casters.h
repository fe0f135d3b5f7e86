// How operands arrive from Python: an address or an enum as an int, a struct as a tuple of its
// fields.
#pragma once

#include <pybind11/pybind11.h>

#include <tuple>

#include "ops.h"

namespace shardline {

// An int that becomes whichever of a pointer, an enum or an Index its field needs.
struct Field {
  Index value;

  template <class T>
  operator T() const {
    if constexpr (std::is_pointer_v<T>) {
      return reinterpret_cast<T>(value);
    } else {
      return static_cast<T>(value);
    }
  }
};

template <class T>
struct FromInt {
  PYBIND11_TYPE_CASTER(T, pybind11::detail::const_name("int"));

  bool load(pybind11::handle source, bool) {
    const Field field{source.cast<Index>()};
    if constexpr (std::is_enum_v<T>) {
      value = field;
    } else {
      value.data = field;
    }
    return true;
  }
};

template <class T, std::size_t Fields>
struct FromTuple {
  PYBIND11_TYPE_CASTER(T, pybind11::detail::const_name("tuple"));

  bool load(pybind11::handle source, bool) {
    if (!PyTuple_Check(source.ptr()) || pybind11::len(source) != Fields) return false;
    value = build(pybind11::reinterpret_borrow<pybind11::tuple>(source),
                  std::make_index_sequence<Fields>());
    return true;
  }

  template <std::size_t... I>
  static T build(const pybind11::tuple& fields, std::index_sequence<I...>) {
    return {Field{pybind11::cast<Index>(fields[I])}...};
  }
};

}  // namespace shardline

namespace pybind11::detail {

// clang-format off
template <class T> struct type_caster<shardline::Array<T>> : shardline::FromInt<shardline::Array<T>> {};
template <> struct type_caster<shardline::Activation> : shardline::FromInt<shardline::Activation> {};
template <> struct type_caster<shardline::Rows> : shardline::FromTuple<shardline::Rows, 4> {};
template <> struct type_caster<shardline::Count> : shardline::FromTuple<shardline::Count, 1> {};
template <class T> struct type_caster<shardline::Table<T>> : shardline::FromTuple<shardline::Table<T>, 4> {};
template <> struct type_caster<shardline::Chunks> : shardline::FromTuple<shardline::Chunks, 4> {};
template <> struct type_caster<shardline::Inputs> : shardline::FromTuple<shardline::Inputs, 4> {};
template <> struct type_caster<shardline::Strided> : shardline::FromTuple<shardline::Strided, 3> {};
template <> struct type_caster<shardline::Matrix> : shardline::FromTuple<shardline::Matrix, 7> {};
template <> struct type_caster<shardline::IntegerMatrix> : shardline::FromTuple<shardline::IntegerMatrix, 13> {};
template <> struct type_caster<shardline::Groups> : shardline::FromTuple<shardline::Groups, 4> {};
template <> struct type_caster<shardline::Cache> : shardline::FromTuple<shardline::Cache, 7> {};
template <> struct type_caster<shardline::Batch> : shardline::FromTuple<shardline::Batch, 6> {};
template <> struct type_caster<shardline::Draws> : shardline::FromTuple<shardline::Draws, 6> {};
template <> struct type_caster<shardline::HeadParts> : shardline::FromTuple<shardline::HeadParts, 3> {};
template <> struct type_caster<shardline::Scoring> : shardline::FromTuple<shardline::Scoring, 3> {};
template <> struct type_caster<shardline::States> : shardline::FromTuple<shardline::States, 12> {};
template <> struct type_caster<shardline::Routing> : shardline::FromTuple<shardline::Routing, 4> {};
// clang-format on

}  // namespace pybind11::detail
