// Python's view of MXNet's arrays and of their updates. kvstore_hvd/_native.pyi documents it.
#include <array>

#include "python/python.h"
#include "update/helpers.h"

namespace hvd::py {
namespace {

PyObject *g_array_type, *g_handle_name, *g_value_name;
PyObject *g_self_test, *g_prepare_gpu;  // each is null once it has succeeded
int (*g_is_recording)(bool*);

ArrayHandle handle_of(PyObject* array) {
  if (!g_array_type || !PyObject_TypeCheck(array, reinterpret_cast<PyTypeObject*>(g_array_type))) {
    PyErr_Format(PyExc_TypeError, "Expected an MXNet NDArray, not %R.", Py_TYPE(array));
    throw ErrorAlreadySet();
  }
  return address(Ref(PyObject_GetAttr(Ref(PyObject_GetAttr(array, g_handle_name)), g_value_name)));
}

PyObject* bind_mxnet(PyObject*, PyObject* arguments) {
  int version;
  PyObject *array_type, *functions, *self_test, *prepare_gpu;
  parse(arguments, "iO!O!OO", &version, &PyType_Type, &array_type, &PyDict_Type, &functions, &self_test, &prepare_gpu);
  const auto lookup = [&](const char* name) {
    PyObject* found = PyDict_GetItemString(functions, name);
    return found ? address(found) : nullptr;
  };
  hvd::bind_mxnet(version, lookup);
  g_is_recording = reinterpret_cast<int (*)(bool*)>(lookup("is_recording"));
  if (!g_is_recording) throw std::invalid_argument("MXNet lacks the function for is_recording");
  Py_INCREF(array_type);
  g_array_type = array_type;
  Py_INCREF(self_test);
  g_self_test = self_test;
  Py_INCREF(prepare_gpu);
  g_prepare_gpu = prepare_gpu;
  drain_before_forks();
  return none();
}

PyObject* describe_ndarray(PyObject*, PyObject* arguments) {
  PyObject* array;
  parse(arguments, "O", &array);
  const ArrayFacts facts = describe_array(handle_of(array));
  return Py_BuildValue("iLN", facts.storage_type, (long long)facts.device, PyLong_FromVoidPtr(facts.variable));
}

PyObject* can_receive(PyObject*, PyObject* arguments) {
  PyObject *output, *input;
  parse(arguments, "OO", &output, &input);
  return PyBool_FromLong(hvd::can_receive(handle_of(output), handle_of(input)));
}

PyObject* is_recording(PyObject*, PyObject*) {
  bool recording = false;
  if (g_is_recording) g_is_recording(&recording);
  return PyBool_FromLong(recording);
}

PyObject* take_fresh_marks(PyObject*, PyObject* arguments) {
  PyObject* arrays;
  parse(arguments, "O!", &PyList_Type, &arrays);
  Handles handles;
  add_handles(handles, arrays, false);
  return PyBool_FromLong(hvd::take_fresh_marks(handles));
}

namespace held {
PyObject* create(PyObject*, PyObject* arguments) {
  PyObject* arrays;
  parse(arguments, "O!", &PyList_Type, &arrays);
  Handles handles;
  add_handles(handles, arrays, true);
  return Class<HeldArrays>::wrap(std::make_shared<HeldArrays>(handles));
}

PyObject* count(PyObject* self, PyObject*) { return PyLong_FromSize_t(Class<HeldArrays>::get(self)->handles.size()); }

PyMethodDef methods[] = {HVD_METHOD(count), {}};
}  // namespace held

PyObject* push_update(PyObject*, PyObject* arguments) {
  PyObject *gradients, *update;
  int priority;
  parse(arguments, "iOO", &priority, &gradients, &update);
  refuse_in_child();
  run_self_test();
  Handles reads;
  add_handles(reads, gradients, false);
  const auto use = std::make_shared<EngineUse>(nullptr, "", priority, reads, Handles(reads.size()));
  attach_update(*use, update);
  without_gil([&] { EngineUse::push(use); });
  return none();
}

PyObject* hold_until_given(PyObject*, PyObject* arguments) {
  PyObject *arrays, *numbers;
  parse(arguments, "OO", &arrays, &numbers);
  Handles handles;
  add_handles(handles, arrays, false);
  const std::shared_ptr<Numbers> awaited = Class<Numbers>::get(numbers);
  without_gil([&] { EngineUse::hold(handles, awaited); });
  return none();
}

PyObject* read_blocked(PyObject*, PyObject* arguments) {
  PyObject *array, *target;
  Py_ssize_t bytes;
  parse(arguments, "OOn", &array, &target, &bytes);
  return PyBool_FromLong(hvd::read_blocked(handle_of(array), static_cast<char*>(address(target)), size_t(bytes)));
}

PyObject* set_update_threads(PyObject*, PyObject* arguments) {
  int threads;
  parse(arguments, "i", &threads);
  Helpers::of_process().resize(size_t(std::max(threads - 1, 0)));
  return none();
}

namespace numbers {
PyObject* create(PyObject*, PyObject*) { return Class<Numbers>::wrap(std::make_shared<Numbers>()); }

PyObject* give(PyObject* self, PyObject* arguments) {
  PyObject *table, *error = nullptr;
  parse(arguments, "S|U", &table, &error);
  std::vector<double> values = from_bytes<double>(table);
  std::string message = error ? text(error) : "";
  without_gil([&] { Class<Numbers>::get(self)->give(std::move(values), std::move(message)); });
  return none();
}

PyObject* are_given(PyObject* self, PyObject*) { return PyBool_FromLong(Class<Numbers>::get(self)->are_given()); }

PyMethodDef methods[] = {HVD_METHOD(give), HVD_METHOD(are_given), {}};
}  // namespace numbers

PyMethodDef functions[] = {HVD_METHOD(bind_mxnet), HVD_METHOD(describe_ndarray), HVD_METHOD(can_receive),
                           HVD_METHOD(push_update), HVD_METHOD(set_update_threads), HVD_METHOD(take_fresh_marks),
                           HVD_METHOD(is_recording), HVD_METHOD(hold_until_given), HVD_METHOD(read_blocked), {}};

}  // namespace

void add_handles(Handles& handles, PyObject* arrays, bool optional) {
  const auto add = [&](PyObject* array) { handles.push_back(optional && array == Py_None ? nullptr : handle_of(array)); };
  if (!PyList_Check(arrays)) return add(arrays);
  for (Py_ssize_t i = 0; i < PyList_Size(arrays); ++i) add(PyList_GetItem(arrays, i));
}

void refuse_in_child() {
  if (in_forked_child()) {
    throw std::runtime_error(
        "A forked child process (a DataLoader worker, for example) cannot take part in an exchange. "
        "Call collectives and the store from the rank's own process.");
  }
}

void run_self_test() {
  PyObject* test = std::exchange(g_self_test, nullptr);  // it pushes arrays itself
  if (!test) return;
  PyObject* result = PyObject_CallObject(test, nullptr);
  if (!result) g_self_test = test;
  const Ref passed(result);
}

void prepare_gpus(const Use& use) {
  const auto on_gpu = [](const Row& row) { return row.device != kCpu; };
  if (g_prepare_gpu && std::any_of(use.rows.begin(), use.rows.end(), on_gpu)) {
    const Ref prepared(PyObject_CallObject(g_prepare_gpu, nullptr));
    g_prepare_gpu = nullptr;
  }
}

// From a tuple: the numbers, two int64 for each row (formula, tensor), the arrays, member, members.
void attach_update(EngineUse& use, PyObject* tuple) {
  PyObject *numbers, *table, *arrays;
  Py_ssize_t member, members;
  parse(tuple, "OSOnn", &numbers, &table, &arrays, &member, &members);
  const auto update = std::make_shared<Update>();
  update->numbers = Class<Numbers>::get(numbers);
  update->member = size_t(member);
  update->members = size_t(members);
  for (const auto& [formula, tensor] : from_bytes<std::array<int64_t, 2>>(table)) {
    update->targets.push_back({{Formula(formula)}, size_t(tensor)});
  }
  use.attach(update, Class<HeldArrays>::get(arrays));
}

void add_arrays(PyObject* module) {
  g_handle_name = Ref(PyUnicode_InternFromString("handle")).release();
  g_value_name = Ref(PyUnicode_InternFromString("value")).release();
  Class<HeldArrays>::add<held::create>(module, "kvstore_hvd._native.HeldArrays", held::methods);
  Class<Numbers>::add<numbers::create>(module, "kvstore_hvd._native.Numbers", numbers::methods);
  require(PyModule_AddFunctions(module, functions) == 0);
}

}  // namespace hvd::py
