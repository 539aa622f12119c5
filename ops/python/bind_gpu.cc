// Python's view of the launches and updates on GPUs. kvstore_hvd/_native.pyi documents it.
#include "gpu/program.h"
#include "python/python.h"
#include "update/gpu_update.h"

namespace hvd::py {
namespace {

using namespace gpu;

template <class T>
T only(PyObject* bytes) {
  return from_bytes<T>(bytes).at(0);
}

template <class Function>
Function function_at(PyObject* number) {
  return reinterpret_cast<Function>(address(number));
}

PyObject* refuse(PyObject*, PyObject*) { throw UnsupportedTypeError("this class has no constructor"); }

PyObject* bind_gpu(PyObject*, PyObject* arguments) {
  int number;
  PyObject *device, *stream;
  parse(arguments, "iOO", &number, &device, &stream);
  bind_device(number, Class<Device>::get(device), address(stream));
  return none();
}

PyObject* bind_update_kernels(PyObject*, PyObject* arguments) {
  int device, formula, type;
  PyObject* kernels;
  parse(arguments, "iiiO", &device, &formula, &type, &kernels);
  bind_kernels(device, Formula(formula), DType(type), from_sequence(kernels, address));
  return none();
}

// These keep the GIL, as they never wait: getting it back could take milliseconds.
namespace device {
PyObject* create(PyObject*, PyObject* arguments) {
  PyObject *driver, *context;
  parse(arguments, "SO", &driver, &context);
  return Class<Device>::wrap(std::make_shared<Device>(only<Driver>(driver), address(context)));
}

PyObject* is_capturing(PyObject* self, PyObject* arguments) {
  PyObject* stream;
  parse(arguments, "O", &stream);
  const CurrentContext current = Class<Device>::get(self)->use();
  return PyBool_FromLong(Class<Device>::get(self)->is_capturing(address(stream)));
}

PyObject* record(PyObject* self, PyObject* arguments) {
  PyObject* stream;
  int sleeps = 0;
  parse(arguments, "O|p", &stream, &sleeps);
  const std::shared_ptr<Device>& device = Class<Device>::get(self);
  const CurrentContext current = device->use();
  return Class<Event>::wrap(std::make_shared<Event>(device, address(stream), sleeps ? Event::kSleeping : Event::kSpinning));
}

PyObject* call(PyObject* self, PyObject* arguments) {
  PyObject* function;
  parse(arguments, "O", &function);
  const CurrentContext current = Class<Device>::get(self)->use();
  return PyObject_CallObject(function, nullptr);
}

PyObject* trim(PyObject* self, PyObject*) {
  without_gil([&] { Class<Device>::get(self)->trim(); });
  return none();
}

PyMethodDef methods[] = {HVD_METHOD(is_capturing), HVD_METHOD(record), HVD_METHOD(call), HVD_METHOD(trim), {}};
}  // namespace device

namespace event {
const Event& of(PyObject* self) { return *Class<Event>::get(self); }

PyObject* handle(PyObject* self, PyObject*) { return PyLong_FromVoidPtr(of(self).handle); }

PyObject* has_happened(PyObject* self, PyObject*) {
  const CurrentContext current = of(self).device->use();
  return PyBool_FromLong(of(self).has_happened());
}

PyObject* wait(PyObject* self, PyObject*) {
  const CurrentContext current = of(self).device->use();
  without_gil([&] { of(self).wait(); });
  return none();
}

PyObject* hold_up(PyObject* self, PyObject* arguments) {
  PyObject* stream;
  parse(arguments, "O", &stream);
  const CurrentContext current = of(self).device->use();
  of(self).hold_up(address(stream));
  return none();
}

PyMethodDef methods[] = {HVD_METHOD(handle), HVD_METHOD(has_happened), HVD_METHOD(wait), HVD_METHOD(hold_up), {}};
}  // namespace event

PyObject* await_launch(PyObject*, PyObject* arguments) {
  PyObject* ticket;
  double seconds;
  parse(arguments, "Od", &ticket, &seconds);
  Use& use = *Class<Use>::get(ticket);
  if (!use.wait_for_launch(0)) refuse_in_child();
  return PyBool_FromLong(use.wait_for_launch(0) || without_gil([&] { return use.wait_for_launch(seconds); }));
}

PyObject* end_of(PyObject*, PyObject* arguments) {
  PyObject* ticket;
  parse(arguments, "O", &ticket);
  const std::shared_ptr<Event> end = Class<Use>::get(ticket)->end_on_gpu();
  return end ? Class<Event>::wrap(end) : none();
}

Move move_of(PyObject* tuple) {
  PyObject *kernels, *pieces;
  long long source_bytes, target_bytes, divisor, neutral;
  double scale;
  int is_copy;
  parse(tuple, "OLLdLLpS", &kernels, &source_bytes, &target_bytes, &scale, &divisor, &neutral, &is_copy, &pieces);
  return {from_sequence(kernels, address), {source_bytes, target_bytes, scale, divisor, neutral, bool(is_copy)},
          from_bytes<Move::Piece>(pieces)};
}

namespace lane {
PyObject* create(PyObject*, PyObject* arguments) {
  PyObject *device, *stream, *grow;
  int is_batched;
  parse(arguments, "OOOp", &device, &stream, &grow, &is_batched);
  return Class<Lane>::wrap(
      std::make_shared<Lane>(Class<Device>::get(device), address(stream), function_at<Lane::Grow>(grow), is_batched));
}

PyObject* add_comm(PyObject* self, PyObject* arguments) {
  PyObject* comm;
  parse(arguments, "O", &comm);
  Class<Lane>::get(self)->comms.push_back(address(comm));
  return none();
}

PyObject* move_alone(PyObject* self, PyObject* arguments) {
  PyObject *key, *tuple, *base;
  parse(arguments, "SOO", &key, &tuple, &base);
  Lane& lane = *Class<Lane>::get(self);
  const CurrentContext current = lane.device->use();
  const auto make = [&] {
    const Move move = move_of(tuple);
    Copies copies{move.kernels.at(0), move.cast, {}, true};
    for (const Move::Piece& piece : move.pieces) copies.pieces.push_back({piece.within, piece.offset, piece.count});
    return std::vector{copies};
  };
  Staging staging;
  lane.launch(lane.prepare(std::string(view(key)), make, staging).at(0), static_cast<char*>(address(base)));
  if (!staging.empty()) lane.device->driver.check(lane.device->driver.synchronize(lane.stream));
  return none();
}

PyMethodDef methods[] = {HVD_METHOD(add_comm), HVD_METHOD(move_alone), {}};
}  // namespace lane

namespace launcher {
Launcher& of(PyObject* self) { return *Class<Launcher>::get(self); }

PyObject* create(PyObject*, PyObject* arguments) {
  PyObject* nccl;
  double spin;
  parse(arguments, "Sd", &nccl, &spin);
  return Class<Launcher>::wrap(std::make_shared<Launcher>(only<Nccl>(nccl), spin));
}

PyObject* add_rings(PyObject* self, PyObject* arguments) {
  long long process_set;
  PyObject* sequence;
  parse(arguments, "LO", &process_set, &sequence);
  const auto lane_of = [](PyObject* lane) { return Class<Lane>::get(lane); };
  const auto lanes = from_sequence(sequence, [&](PyObject* ring) { return from_sequence(ring, lane_of); });
  return Class<Rings>::wrap(without_gil([&] { return of(self).add_rings(process_set, lanes); }));
}

PyObject* remove_rings(PyObject* self, PyObject* arguments) {
  PyObject* rings;
  parse(arguments, "O", &rings);
  without_gil([&] { of(self).remove_rings(Class<Rings>::get(rings)); });
  return none();
}

template <void (Launcher::*method)()>
PyObject* call(PyObject* self, PyObject*) {
  without_gil([&] { (of(self).*method)(); });
  return none();
}

template <void (Launcher::*method)(const std::string&)>
PyObject* tell(PyObject* self, PyObject* arguments) {
  PyObject* string;
  parse(arguments, "U", &string);
  const std::string message = text(string);
  without_gil([&] { (of(self).*method)(message); });
  return none();
}

constexpr auto launch_on_a_thread = call<&Launcher::launch_on_a_thread>;
constexpr auto settle = call<&Launcher::settle>, close = call<&Launcher::close>;
constexpr auto stop = tell<&Launcher::stop>, fail_flights = tell<&Launcher::fail_flights>;

PyObject* reason_to_stop(PyObject* self, PyObject*) {
  return to_text(without_gil([&] { return of(self).reason_to_stop(); }));
}

PyObject* call_under_way(PyObject* self, PyObject*) {
  const auto call = without_gil([&] { return of(self).call_under_way(); });
  return call ? Py_BuildValue("KL", (unsigned long long)call->first, (long long)call->second) : none();
}

PyMethodDef methods[] = {HVD_METHOD(add_rings),      HVD_METHOD(remove_rings),   HVD_METHOD(launch_on_a_thread),
                         HVD_METHOD(settle),         HVD_METHOD(close),          HVD_METHOD(stop),
                         HVD_METHOD(reason_to_stop), HVD_METHOD(fail_flights),   HVD_METHOD(call_under_way), {}};
}  // namespace launcher

UpdatePlaces places_of(PyObject* tuple) {
  PyObject* offsets;
  int hold_sums, are_half;
  parse(tuple, "Spp", &offsets, &hold_sums, &are_half);
  return {from_bytes<int64_t>(offsets), bool(hold_sums), bool(are_half)};
}

Step step_of(PyObject* pair) {
  const char* name;
  PyObject *fields, *function, *words, *patches;
  long long first, second;
  parse(pair, "sO", &name, &fields);
  const std::string_view kind = name;
  if (kind == "calls") return from_bytes<Call>(fields);
  if (kind == "update") return places_of(fields);
  if (kind == "table") {
    parse(fields, "SSL", &words, &patches, &first);
    return Table{from_bytes<int64_t>(words), from_bytes<Patch>(patches), first};
  }
  if (kind == "kernel") {
    parse(fields, "OLLSS", &function, &first, &second, &words, &patches);
    return Kernel{address(function), size_t(first), size_t(second), from_bytes<int64_t>(words), from_bytes<Patch>(patches)};
  }
  parse(fields, "OS", &function, &words);
  return HostStage{function_at<HostStage::Function>(function), from_bytes<Call>(words)};
}

PyObject* gpu_plan(PyObject*, PyObject* arguments) {
  PyObject *launcher, *rings, *layout, *packs, *encodes, *stages, *unpacks, *decodes, *sums;
  Py_ssize_t ring_count;
  parse(arguments, "OOnSOOOOOO", &launcher, &rings, &ring_count, &layout, &packs, &encodes, &stages, &unpacks, &decodes,
        &sums);
  const auto program = std::make_shared<Program>();
  program->launcher = Class<Launcher>::get(launcher);
  program->rings = Class<Rings>::get(rings);
  program->ring_count = size_t(ring_count);
  program->layout = only<Layout>(layout);
  program->packs = from_sequence(packs, move_of);
  program->unpacks = from_sequence(unpacks, move_of);
  program->encodes = from_sequence(encodes, step_of);
  program->stages = from_sequence(stages, step_of);
  program->decodes = from_sequence(decodes, step_of);
  if (sums != Py_None) program->sums = places_of(sums);
  return Class<Replay>::wrap(program);
}

PyMethodDef no_methods[] = {{}};
PyMethodDef functions[] = {HVD_METHOD(bind_gpu), HVD_METHOD(bind_update_kernels), HVD_METHOD(await_launch),
                           HVD_METHOD(end_of),   HVD_METHOD(gpu_plan),            {}};

}  // namespace

void add_gpu(PyObject* module) {
  Class<Device>::add<device::create>(module, "kvstore_hvd._native.Device", device::methods);
  Class<Event>::add<refuse>(module, "kvstore_hvd._native.Event", event::methods);
  Class<Lane>::add<lane::create>(module, "kvstore_hvd._native.Lane", lane::methods);
  Class<Rings>::add<refuse>(module, "kvstore_hvd._native.Rings", no_methods);
  Class<Launcher>::add<launcher::create>(module, "kvstore_hvd._native.Launcher", launcher::methods);
  require(PyModule_AddFunctions(module, functions) == 0);
}

}  // namespace hvd::py
