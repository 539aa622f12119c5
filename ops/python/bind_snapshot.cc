// Tells whether a model still has the same arrays, without a step of Python for each. See kvstore_hvd/_native.pyi.
#include "python/python.h"

namespace hvd::py {
namespace {

// Calls `visit` with each item of each getter's list, and with None after each list, while it returns true.
template <class Visit>
bool for_each_array(PyObject* getters, Visit visit) {
  for (Py_ssize_t i = 0; i < PyList_Size(getters); ++i) {
    const Ref arrays(PyObject_CallObject(PyList_GetItem(getters, i), nullptr));
    const Py_ssize_t size = arrays == Py_None ? 0 : PyList_Size(arrays);
    require(size >= 0);
    for (Py_ssize_t item = 0; item < size; ++item) {
      if (!visit(PyList_GetItem(arrays, item))) return false;
    }
    if (!visit(Py_None)) return false;
  }
  return true;
}

PyObject* take_snapshot(PyObject*, PyObject* arguments) {
  PyObject* getters;
  parse(arguments, "O!", &PyList_Type, &getters);
  Ref snapshot(PyList_New(0));
  require(for_each_array(getters, [&](PyObject* array) { return PyList_Append(snapshot, array) == 0; }));
  return snapshot.release();
}

PyObject* matches_snapshot(PyObject*, PyObject* arguments) {
  PyObject *getters, *snapshot;
  parse(arguments, "O!O!", &PyList_Type, &getters, &PyList_Type, &snapshot);
  const Py_ssize_t size = PyList_Size(snapshot);
  Py_ssize_t next = 0;
  const auto is_next = [&](PyObject* array) { return next < size && PyList_GetItem(snapshot, next++) == array; };
  return PyBool_FromLong(for_each_array(getters, is_next) && next == size);
}

PyMethodDef functions[] = {HVD_METHOD(take_snapshot), HVD_METHOD(matches_snapshot), {}};

}  // namespace

void add_snapshot(PyObject* module) { require(PyModule_AddFunctions(module, functions) == 0); }

}  // namespace hvd::py
