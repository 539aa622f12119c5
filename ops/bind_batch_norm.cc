// SyncBatchNorm as a custom operator of MXNet's, and Python's view of its loops.
//
// MXNet asks an operator about itself ten times a call, which costs more from Python than the pass does.
// It runs each pass on a thread of its own once the arrays are ready, so a pass may wait for other ranks.
#include <atomic>
#include <numeric>
#include <sstream>

#include "batch_norm.h"
#include "python.h"

namespace hvd::py {
namespace {

using batch_norm::Output;
using batch_norm::Pass;

// As in mxnet/c_api.h.
struct CallbackList {
  int count;
  void** functions;
  void** contexts;
};
enum Request { kNotWanted = 0, kAdd = 3 };
constexpr int kWritableView = 0x200;

PyObject *g_run_pass, *g_prepare_context;
std::atomic<bool> g_used{false};

// A node of a graph, or one call of it, whose backward pass needs the forward one's sums.
struct Layer {
  std::string name;
  int axis = 1;
  Pass pass{};
  std::vector<double> sums;
  void* contexts[8];
};

template <size_t kCount>
int hand_over(Layer* layer, void* (&functions)[kCount], CallbackList* list) {
  std::fill_n(layer->contexts, kCount, layer);
  *list = {kCount, functions, layer->contexts};
  return true;
}

int destroy(Layer* layer) {
  delete layer;
  return true;
}

std::string run_in_python(Layer& layer) {
  const auto view_of = [](void* data, size_t bytes) {
    return PyMemoryView_FromMemory(static_cast<char*>(data), Py_ssize_t(bytes), kWritableView);
  };
  const PyGILState_STATE state = PyGILState_Ensure();
  std::string error = "SyncBatchNorm was interrupted.";
  try {
    error = text(Ref(PyObject_CallFunction(g_run_pass, "sNN", layer.name.c_str(), view_of(&layer.pass, sizeof(Pass)),
                                           view_of(layer.sums.data(), layer.sums.size() * sizeof(double)))));
  } catch (const ErrorAlreadySet&) {
    PyErr_WriteUnraisable(g_run_pass);
  }
  PyGILState_Release(state);
  return error;
}

long long at(ArrayHandle array) { return reinterpret_cast<long long>(dense_array(array).data); }
Output output(ArrayHandle array, int request) { return {request == kNotWanted ? 0 : at(array), request == kAdd}; }

// `inputs` are x, gamma and beta, and the running statistics come last. The handles are ours to free.
int run(Layer& layer, ArrayHandle* arrays, int count, ArrayHandle* inputs) {
  Pass& pass = layer.pass;
  const DenseArray x = dense_array(inputs[0]);
  const auto axis = x.shape.begin() + (layer.axis + x.shape.size()) % x.shape.size();
  pass.outer = std::accumulate(x.shape.begin(), axis, 1LL, std::multiplies());
  pass.channels = *axis;
  pass.inner = std::accumulate(axis + 1, x.shape.end(), 1LL, std::multiplies());
  pass.dtype = int64_t(x.type);
  pass.device = describe_array(inputs[0]).device;
  pass.x = at(inputs[0]), pass.gamma = at(inputs[1]), pass.beta = at(inputs[2]);
  pass.running_mean = at(arrays[count - 2]), pass.running_var = at(arrays[count - 1]);
  layer.sums.resize(batch_norm::kSumRows * pass.channels);
  const std::string error = run_in_python(layer);
  // MXNet passes any array's error on to the outputs. Returning false would lose the message.
  if (!error.empty()) fail_array(arrays[count - 1], error);
  std::for_each(arrays, arrays + count, free_array);
  return true;
}

int forward(int count, ArrayHandle* arrays, int*, const int* requests, int training, Layer* layer) {
  layer->pass.backward = false;
  layer->pass.training = training;
  layer->pass.result = output(arrays[3], requests[0]);
  return run(*layer, arrays, count, arrays);
}

// The arrays are dy, the three inputs, y, their three gradients and the running statistics.
int backward(int count, ArrayHandle* arrays, int*, const int* requests, int, Layer* layer) {
  layer->pass.backward = true;
  layer->pass.dy = at(arrays[0]);
  layer->pass.result = output(arrays[5], requests[0]);
  layer->pass.gamma_grad = output(arrays[6], requests[1]);
  layer->pass.beta_grad = output(arrays[7], requests[2]);
  return run(*layer, arrays, count, arrays + 1);
}

const char* g_arguments[] = {"data", "gamma", "beta", nullptr};
const char* g_outputs[] = {"output", nullptr};
const char* g_auxiliary_states[] = {"moving_mean", "moving_var", nullptr};

template <const char** kNames>
int list_names(const char*** names, Layer*) {
  *names = kNames;
  return true;
}

// Here and below, the order is that of the three lists.
int infer_shape(int, int* ndims, int** shapes, Layer* layer) {
  if (layer->axis < -ndims[0] || layer->axis >= ndims[0]) {
    throw std::invalid_argument("SyncBatchNorm's axis is " + std::to_string(layer->axis) + ", but its input has " +
                                std::to_string(ndims[0]) + " known dimensions. Name the channels' axis.");
  }
  for (int i : {1, 2, 4, 5}) ndims[i] = 1, shapes[i] = shapes[0] + (layer->axis + ndims[0]) % ndims[0];
  ndims[3] = ndims[0], shapes[3] = shapes[0];
  return true;
}

int infer_type(int, int* types, Layer*) {
  const DType type = DType(types[0]);
  if (type != DType::kFloat16 && type != DType::kFloat32 && type != DType::kFloat64) {
    throw std::invalid_argument("SyncBatchNorm takes float16, float32 or float64. Cast its input with astype().");
  }
  for (int i : {1, 2, 4, 5}) types[i] = int(type == DType::kFloat16 ? DType::kFloat32 : type);
  types[3] = types[0];
  return true;
}

int backward_needs(const int*, const int*, const int*, int* count, int** needs, Layer*) {
  static int dy_and_inputs[] = {0, 1, 2, 3};
  *count = 4, *needs = dy_and_inputs;
  return true;
}

void prepare_context(const char* context) {
  thread_local std::string prepared;
  if (prepared == context) return;
  prepared = context;
  const PyGILState_STATE state = PyGILState_Ensure();
  PyObject* result = PyObject_CallFunction(g_prepare_context, "s", context);
  if (!result) PyErr_WriteUnraisable(g_prepare_context);
  Py_XDECREF(result);
  PyGILState_Release(state);
}

// On the thread that pushes the call.
int create_call(const char* context, int, unsigned**, const int*, const int*, CallbackList* list, Layer* node) {
  prepare_context(context);
  static void* functions[] = {(void*)destroy, (void*)forward, (void*)backward};
  return hand_over(new Layer(*node), functions, list);
}

// Unlike strtod, it ignores the locale.
double number(const char* digits) {
  std::istringstream stream(digits);
  stream.imbue(std::locale::classic());
  double value;
  if (!(stream >> value)) throw std::invalid_argument(std::string("SyncBatchNorm needs a number, not ") + digits);
  return value;
}

int create_node(const char*, int count, const char** keys, const char** values, CallbackList* list) {
  static void* functions[] = {(void*)destroy, (void*)list_names<g_arguments>, (void*)list_names<g_outputs>,
                              (void*)list_names<g_auxiliary_states>, (void*)infer_shape, (void*)backward_needs,
                              (void*)create_call, (void*)infer_type};
  g_used = true;
  Layer layer;
  for (int i = 0; i < count; ++i) {
    const std::string_view key = keys[i], value = values[i];
    if (key == "layer") layer.name = value;
    if (key == "axis") layer.axis = int(number(values[i]));
    if (key == "eps") layer.pass.eps = number(values[i]);
    if (key == "momentum") layer.pass.momentum = number(values[i]);
    if (key == "fix_gamma") layer.pass.fix_gamma = value == "True";
  }
  return hand_over(new Layer(layer), functions, list);
}

PyObject* batch_norm_operator(PyObject*, PyObject* arguments) {
  parse(arguments, "OO", &g_run_pass, &g_prepare_context);
  Py_INCREF(g_run_pass);
  Py_INCREF(g_prepare_context);
  return PyLong_FromVoidPtr((void*)create_node);
}

PyObject* batch_norm_is_used(PyObject*, PyObject*) { return PyBool_FromLong(g_used); }

template <auto loop>
PyObject* call_loop(PyObject* arguments) {
  PyObject *pass, *sums;
  parse(arguments, "OO", &pass, &sums);
  const Pass& what = *static_cast<Pass*>(address(pass));
  double* table = static_cast<double*>(address(sums));
  without_gil([&] { loop(what, table); });
  return none();
}

PyObject* measure_channels(PyObject*, PyObject* arguments) { return call_loop<batch_norm::measure>(arguments); }
PyObject* apply_channels(PyObject*, PyObject* arguments) { return call_loop<batch_norm::apply>(arguments); }

PyMethodDef functions[] = {HVD_METHOD(batch_norm_operator), HVD_METHOD(batch_norm_is_used),
                           HVD_METHOD(measure_channels), HVD_METHOD(apply_channels), {}};

}  // namespace

void add_batch_norm(PyObject* module) { require(PyModule_AddFunctions(module, functions) == 0); }

}  // namespace hvd::py
