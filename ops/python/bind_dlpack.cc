// Reads the addresses and layouts of arrays through DLPack. kvstore_hvd/_native.pyi documents it.
#include <optional>

#include "python/python.h"

namespace hvd::py {
namespace {

// DLPack's structures and numbers, as of its version 1.
struct DlTensor {
  char* data;
  int32_t device_type, device_id, dimensions;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Versioned {
  uint32_t major, minor;
  void* manager;
  void (*deleter)(Versioned*);
  uint64_t flags;
  DlTensor tensor;
};

// What a class offers as `__dlpack_c_exchange_api__`.
struct ExchangeApi {
  uint32_t major, minor;
  const ExchangeApi* older;
  void* allocate;
  int (*export_array)(void* array, Versioned**);
  void *import_array, *view_array;
  int (*current_stream)(int32_t device_type, int32_t device_id, void** stream);
};

constexpr int32_t kHost = 1, kCuda = 2, kPinned = 3, kManaged = 13;
constexpr uint64_t kReadOnlyOrCopied = 1 | 2;

std::optional<DType> type_of(const DlTensor& tensor) {
  static constexpr struct {
    uint8_t code, bits;
    DType type;
  } kTypes[] = {{2, 32, DType::kFloat32}, {2, 16, DType::kFloat16},   {4, 16, DType::kBFloat16},    {2, 64, DType::kFloat64},
                {0, 8, DType::kInt8},     {0, 32, DType::kInt32},     {0, 64, DType::kInt64},       {1, 8, DType::kUint8},
                {6, 8, DType::kBool},     {5, 64, DType::kComplex64}, {5, 128, DType::kComplex128}};
  for (const auto& each : kTypes) {
    if (each.code == tensor.code && each.bits == tensor.bits && tensor.lanes == 1) return each.type;
  }
  return std::nullopt;
}

int64_t count_of(const DlTensor& tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor.dimensions; ++axis) count *= tensor.shape[axis];
  return count;
}

// In row-major order, without gaps.
bool is_dense(const DlTensor& tensor) {
  if (!tensor.strides || count_of(tensor) == 0) return true;
  int64_t expected = 1;
  for (int axis = tensor.dimensions; axis-- > 0; expected *= tensor.shape[axis]) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != expected) return false;
  }
  return true;
}

struct Export {
  const DlTensor& tensor;
  bool is_writable;

  explicit Export(const DlTensor& plain) : tensor(plain), is_writable(true) {}
  explicit Export(const Versioned& whole) : tensor(whole.tensor), is_writable(!(whole.flags & kReadOnlyOrCopied)) {}
  char* address() const { return tensor.data + tensor.byte_offset; }
};

// The capsule is never marked as used, so its destructor releases the array.
Export export_in(PyObject* capsule) {
  const bool is_versioned = PyCapsule_IsValid(capsule, "dltensor_versioned");
  void* pointer = PyCapsule_GetPointer(capsule, is_versioned ? "dltensor_versioned" : "dltensor");
  require(pointer);
  return is_versioned ? Export(*static_cast<Versioned*>(pointer)) : Export(*static_cast<DlTensor*>(pointer));
}

bool class_has(PyObject* object, const char* name) {
  return PyObject_HasAttrString(reinterpret_cast<PyObject*>(Py_TYPE(object)), name);
}

const ExchangeApi* api_of(PyObject* array) {
  constexpr char kName[] = "__dlpack_c_exchange_api__";
  if (!class_has(array, kName)) return nullptr;
  const Ref capsule(PyObject_GetAttrString(reinterpret_cast<PyObject*>(Py_TYPE(array)), kName));
  if (!PyCapsule_IsValid(capsule, "dlpack_exchange_api")) return nullptr;
  auto api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  while (api && api->major != 1) api = api->older;
  return api;
}

// Keeps arrays' memory alive.
class Exports {
 public:
  ~Exports() {
    for (Versioned* each : held_) {
      if (each->deleter) each->deleter(each);
    }
  }

  std::optional<Export> add(const ExchangeApi& api, PyObject* array) {
    Versioned* made = nullptr;
    if (api.export_array(array, &made) != 0 || !made) return PyErr_Clear(), std::nullopt;
    return Export(*held_.emplace_back(made));
  }

 private:
  std::vector<Versioned*> held_;
};

bool answers_yes(PyObject* array, PyObject* method) {
  return Ref(PyObject_CallMethodObjArgs(array, method, nullptr)) == Py_True;
}

// PyTorch may only mark a view as negated or conjugated, which DLPack cannot say.
bool is_marked(PyObject* array, DType type) {
  static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");
  static PyObject* const is_conj = PyUnicode_InternFromString("is_conj");
  return answers_yes(array, is_neg) || (type != scalar_type(type) && answers_yes(array, is_conj));
}

// Paddle's export takes any tensor for a dense one, and reads stray memory if it is sparse or cleared.
bool is_safe_to_export(PyObject* array) {
  static PyObject* const is_dense = PyUnicode_InternFromString("is_dense");
  return answers_yes(array, is_dense);
}

PyObject* take_in(PyObject*, PyObject* arguments) {
  PyObject* arrays;
  int is_written;
  parse(arguments, "O!p", &PyList_Type, &arrays, &is_written);
  const auto exports = std::make_shared<Exports>();
  std::vector<int64_t> layout;
  std::vector<Row> rows;
  const ExchangeApi* api = nullptr;
  PyTypeObject* seen = &PyCapsule_Type;
  bool may_be_marked = false, may_be_unsafe = false;
  for (Py_ssize_t i = 0; i < PyList_Size(arrays); ++i) {
    PyObject* array = PyList_GetItem(arrays, i);
    if (Py_TYPE(array) != seen) {
      const ExchangeApi* own = api_of(array);
      if (!own || (i > 0 && own != api)) return none();  // another library has other streams
      api = own, seen = Py_TYPE(array);
      may_be_marked = class_has(array, "is_neg"), may_be_unsafe = class_has(array, "is_dense");
    }
    if (may_be_unsafe && !is_safe_to_export(array)) return none();
    const std::optional<Export> exported = api ? exports->add(*api, array) : export_in(array);
    if (!exported) return none();
    const DlTensor& tensor = exported->tensor;
    const std::optional<DType> type = type_of(tensor);
    const bool on_host = tensor.device_type == kHost || tensor.device_type == kPinned;
    const int64_t device = on_host ? kCpu : tensor.device_id, count = count_of(tensor);
    if (!type || !(on_host || tensor.device_type == kCuda || tensor.device_type == kManaged) || (count && !tensor.data) ||
        (i > 0 && device != rows[0].device) || !is_dense(tensor) || (is_written && !exported->is_writable) ||
        (may_be_marked && is_marked(array, *type))) {
      return none();
    }
    layout.insert(layout.end(), {int64_t(*type), device, tensor.dimensions});
    layout.insert(layout.end(), tensor.shape, tensor.shape + tensor.dimensions);
    char* address = exported->address();
    rows.push_back({address, is_written ? address : nullptr, count * int64_t(item_size(*type)), *type, device});
  }
  return Py_BuildValue("NNN", to_bytes(layout), to_bytes(rows), Class<Exports>::wrap(exports));
}

PyObject* read_capsule(PyObject*, PyObject* arguments) {
  PyObject* capsule;
  parse(arguments, "O", &capsule);
  const Export exported = export_in(capsule);
  const DlTensor& tensor = exported.tensor;
  const std::optional<DType> type = type_of(tensor);
  const std::vector<int64_t> shape(tensor.shape, tensor.shape + tensor.dimensions);
  return Py_BuildValue("NNNNN", PyLong_FromVoidPtr(exported.address()), type ? PyLong_FromLong(long(*type)) : none(),
                       to_list(shape, PyLong_FromLongLong), PyBool_FromLong(is_dense(tensor)),
                       PyBool_FromLong(exported.is_writable));
}

PyObject* current_stream(PyObject*, PyObject* arguments) {
  PyObject* array;
  int device;
  parse(arguments, "Oi", &array, &device);
  const ExchangeApi* api = api_of(array);
  if (!api) return none();
  void* stream = nullptr;
  require(api->current_stream(kCuda, device, &stream) == 0);
  return PyLong_FromVoidPtr(stream);
}

PyObject* refuse(PyObject*, PyObject*) { throw UnsupportedTypeError("only take_in makes these"); }

PyMethodDef no_methods[] = {{}};
PyMethodDef functions[] = {HVD_METHOD(take_in), HVD_METHOD(read_capsule), HVD_METHOD(current_stream), {}};

}  // namespace

void add_dlpack(PyObject* module) {
  Class<Exports>::add<refuse>(module, "kvstore_hvd._native.Exports", no_methods);
  require(PyModule_AddFunctions(module, functions) == 0);
}

}  // namespace hvd::py
