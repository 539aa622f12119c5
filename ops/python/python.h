// What the bindings share. They use only the stable ABI, so one wheel serves every Python.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "mxnet/engine_op.h"

namespace hvd::py {

struct ErrorAlreadySet {};

inline void require(bool ok) {
  if (!ok) throw ErrorAlreadySet();
}

// Owns a new reference.
class Ref {
 public:
  explicit Ref(PyObject* object) : object_(object) { require(object); }
  Ref(const Ref&) = delete;
  ~Ref() { Py_XDECREF(object_); }
  operator PyObject*() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_;
};

class WithoutGil {
 public:
  ~WithoutGil() noexcept(false) { PyEval_RestoreThread(state_); }  // it unwinds daemon threads at exit

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

class WithGil {
 public:
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = PyGILState_Ensure();
};

template <class Function>
auto without_gil(Function function) {
  const WithoutGil released;
  return function();
}

template <PyObject* (*function)(PyObject*, PyObject*)>
PyObject* guarded(PyObject* self, PyObject* arguments) {
  try {
    return function(self, arguments);
  } catch (const ErrorAlreadySet&) {
  } catch (const SparseArrayError& error) {
    PyErr_SetString(PyExc_BufferError, error.what());
  } catch (const UnsupportedTypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

#define HVD_METHOD(name) {#name, hvd::py::guarded<name>, METH_VARARGS, nullptr}

template <class... Targets>
void parse(PyObject* arguments, const char* format, Targets... targets) {
  require(PyArg_ParseTuple(arguments, format, targets...));
}

inline PyObject* none() { Py_RETURN_NONE; }

inline int64_t integer(PyObject* object) {
  const int64_t value = PyLong_AsLongLong(object);
  require(value != -1 || !PyErr_Occurred());
  return value;
}

inline void* address(PyObject* object) {
  void* value = PyLong_AsVoidPtr(object);
  require(value || !PyErr_Occurred());
  return value;
}

inline std::string_view view(PyObject* bytes) {
  char* data;
  Py_ssize_t size;
  require(PyBytes_AsStringAndSize(bytes, &data, &size) == 0);
  return {data, size_t(size)};
}

inline std::string text(PyObject* string) {
  return std::string(view(Ref(PyUnicode_AsEncodedString(string, "utf-8", "backslashreplace"))));
}

inline PyObject* to_text(const std::string& text) {
  return PyUnicode_DecodeUTF8(text.data(), Py_ssize_t(text.size()), "replace");
}

template <class T>
std::vector<T> from_bytes(PyObject* bytes) {
  const std::string_view data = view(bytes);
  if (data.size() % sizeof(T)) throw std::invalid_argument("the bytes hold no whole number of items");
  std::vector<T> items(data.size() / sizeof(T));
  if (!items.empty()) std::memcpy(items.data(), data.data(), data.size());
  return items;
}

template <class Items>
PyObject* to_bytes(const Items& items) {
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(items.data()), items.size() * sizeof(items[0]));
}

template <class Convert>
auto from_sequence(PyObject* sequence, Convert convert) {
  const Ref tuple(PySequence_Tuple(sequence));
  std::vector<decltype(convert(sequence))> items;
  for (Py_ssize_t i = 0, size = PyTuple_Size(tuple); i < size; ++i) items.push_back(convert(PyTuple_GetItem(tuple, i)));
  return items;
}

template <class Items, class Convert>
PyObject* to_list(const Items& items, Convert convert) {
  Ref list(PyList_New(0));
  for (const auto& item : items) require(PyList_Append(list, Ref(convert(item))) == 0);
  return list.release();
}

// The Python class that holds a shared T.
template <class T>
class Class {
 public:
  using Factory = PyObject* (*)(PyObject*, PyObject*);

  template <Factory create>
  static void add(PyObject* module, const char* qualified_name, PyMethodDef* methods) {
    const newfunc construct = [](PyTypeObject*, PyObject* arguments, PyObject*) {
      return guarded<create>(nullptr, arguments);
    };
    PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(construct)},
                           {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                           {Py_tp_methods, methods},
                           {0, nullptr}};
    PyType_Spec spec{qualified_name, sizeof(Box), 0, Py_TPFLAGS_DEFAULT, slots};
    type_ = reinterpret_cast<PyTypeObject*>(Ref(PyType_FromSpec(&spec)).release());
    require(PyObject_SetAttrString(module, std::strrchr(qualified_name, '.') + 1, reinterpret_cast<PyObject*>(type_)) == 0);
  }

  static PyObject* wrap(std::shared_ptr<T> value) {
    PyObject* object = Ref(PyType_GenericAlloc(type_, 0)).release();
    new (&reinterpret_cast<Box*>(object)->value) std::shared_ptr<T>(std::move(value));
    return object;
  }

  static bool holds(PyObject* object) { return Py_TYPE(object) == type_; }

  static const std::shared_ptr<T>& get(PyObject* object) {
    if (!holds(object)) throw UnsupportedTypeError("an argument has the wrong native type");
    return reinterpret_cast<Box*>(object)->value;
  }

 private:
  struct Box {
    PyObject_HEAD
    std::shared_ptr<T> value;
  };

  static void destroy(PyObject* object) {
    reinterpret_cast<Box*>(object)->value.~shared_ptr();
    PyObject_Free(object);
    Py_DECREF(reinterpret_cast<PyObject*>(type_));
  }

  static inline PyTypeObject* type_;
};

// Each adds its classes and functions to the module.
void add_arrays(PyObject* module);
void add_queue(PyObject* module);
void add_host(PyObject* module);
void add_rounds(PyObject* module);
void add_process(PyObject* module);
void add_batch_norm(PyObject* module);
void add_gpu(PyObject* module);
void add_dlpack(PyObject* module);
void add_snapshot(PyObject* module);

// For pushing MXNet's arrays. `arrays` is one or a list, and if `optional`, None gives a null handle.
void add_handles(Handles& handles, PyObject* arrays, bool optional);
void attach_update(EngineUse& use, PyObject* tuple);
void refuse_in_child();
void run_self_test();
void prepare_gpus(const Use& use);

// Whether this process is a forked child of one that had a queue.
bool in_forked_child();
void mark_forked_children();
void drain_before_forks();

}  // namespace hvd::py
