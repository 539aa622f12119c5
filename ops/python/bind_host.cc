// Python's view of the host loops, windows, routes and plans. kvstore_hvd/_native.pyi documents it.
#include "host/cycle.h"
#include "python/python.h"

namespace hvd::py {
namespace {

template <class Pointer>
Pointer as(unsigned long long address) {
  return reinterpret_cast<Pointer>(uintptr_t(address));
}

mpi::Handle mpi_handle(PyObject* number) { return mpi::Handle(PyLong_AsUnsignedLongLongMask(number)); }

std::vector<Recipe> recipes_of(PyObject* sequence) {
  return from_sequence(sequence, [](PyObject* tuple) {
    long long type, wire, combiner, divisor;
    double prescale, postscale, threshold = 0;
    parse(tuple, "LLLddL|d", &type, &wire, &combiner, &prescale, &postscale, &divisor, &threshold);
    return Recipe{DType(type), DType(wire), Combiner(combiner), prescale, {postscale, divisor}, threshold};
  });
}

PyObject* bind_mpi(PyObject*, PyObject* arguments) {
  unsigned long long isend, irecv, iallreduce, test, byte, bitwise_and;
  parse(arguments, "KKKKKK", &isend, &irecv, &iallreduce, &test, &byte, &bitwise_and);
  mpi::Library& library = mpi::library;
  library = {as<decltype(library.isend)>(isend), as<decltype(library.irecv)>(irecv),
             as<decltype(library.iallreduce)>(iallreduce), as<decltype(library.test)>(test), byte, bitwise_and};
  return none();
}

PyObject* await_request(PyObject*, PyObject* arguments) {
  unsigned long long request;
  parse(arguments, "K", &request);
  without_gil([&] { mpi::wait(as<mpi::Request*>(request)); });
  return none();
}

PyObject* use_simd(PyObject*, PyObject* arguments) {
  int wanted;
  parse(arguments, "p", &wanted);
  return PyUnicode_FromString(hvd::use_simd(wanted));
}

// How many scalars the loops see in `count` elements.
size_t scalars(long long count, DType type) { return size_t(count) * item_size(type) / item_size(scalar_type(type)); }

PyObject* combine(PyObject*, PyObject* arguments) {
  unsigned long long output;
  PyObject* sequence;
  long long count, code, combiner, divisor;
  double factor;
  parse(arguments, "KOLLLdL", &output, &sequence, &count, &code, &combiner, &factor, &divisor);
  const std::vector<void*> inputs = from_sequence(sequence, address);
  const DType type{code};
  without_gil([&] {
    hvd::combine(as<void*>(output), inputs.data(), int(inputs.size()), scalars(count, type), scalar_type(type),
                 Combiner(combiner), {factor, divisor});
  });
  return none();
}

PyObject* convert(PyObject*, PyObject* arguments) {
  unsigned long long output, input;
  long long output_code, input_code, count;
  double factor;
  parse(arguments, "KLKLLd", &output, &output_code, &input, &input_code, &count, &factor);
  const DType from{input_code}, to{output_code};
  without_gil([&] {
    hvd::convert(as<void*>(output), scalar_type(to), as<void*>(input), scalar_type(from), scalars(count, from), factor);
  });
  return none();
}

namespace window {
PyObject* create(PyObject*, PyObject* arguments) {
  unsigned long long memory, slot_bytes;
  int position, size;
  double spin_seconds;
  parse(arguments, "KKiid", &memory, &slot_bytes, &position, &size, &spin_seconds);
  return Class<Window>::wrap(std::make_shared<Window>(as<char*>(memory), slot_bytes, position, size, spin_seconds));
}

PyObject* bytes_needed(PyObject*, PyObject* arguments) {
  unsigned long long slot_bytes;
  int size;
  parse(arguments, "Ki", &slot_bytes, &size);
  return PyLong_FromSize_t(Window::bytes_needed(slot_bytes, size));
}

PyMethodDef methods[] = {{"bytes_needed", guarded<bytes_needed>, METH_VARARGS | METH_STATIC, nullptr}, {}};
}  // namespace window

namespace route {
Tier tier_of(PyObject* tuple) {
  PyObject *window, *comm, *peers;
  Py_ssize_t position, owners;
  parse(tuple, "OO!Onn", &window, &PyLong_Type, &comm, &peers, &position, &owners);
  return {window == Py_None ? nullptr : Class<Window>::get(window), mpi_handle(comm),
          from_sequence(peers, [](PyObject* peer) { return int(integer(peer)); }), size_t(position), size_t(owners)};
}

std::pair<Step, size_t> step_of(PyObject* tuple) {
  int step, tier;
  parse(tuple, "ii", &step, &tier);
  return {Step(step), tier};
}

PyObject* create(PyObject*, PyObject* arguments) {
  PyObject *tiers, *steps;
  unsigned long long piece_bytes, message_bytes;
  parse(arguments, "OOKK", &tiers, &steps, &piece_bytes, &message_bytes);
  return Class<Route>::wrap(
      std::make_shared<Route>(from_sequence(tiers, tier_of), from_sequence(steps, step_of), piece_bytes, message_bytes));
}

PyObject* allreduce(PyObject* self, PyObject* arguments) {
  PyObject *transfer, *sequence;
  parse(arguments, "OO", &transfer, &sequence);
  const std::vector<Recipe> recipes = recipes_of(sequence);
  const std::vector<Row>& rows = Class<Transfer>::get(transfer)->rows;
  without_gil([&] {
    Phases phases;
    for (const Recipe& recipe : recipes) {
      const Stream stream(rows, recipe);
      Class<Route>::get(self)->run(stream, {0, stream.count}, phases);
    }
  });
  return none();
}

PyMethodDef methods[] = {HVD_METHOD(allreduce), {}};
}  // namespace route

PyObject* host_plan(PyObject*, PyObject* arguments) {
  PyObject *route, *recipes, *order, *sizes;
  int kind;
  Py_ssize_t slice_bytes, own;
  parse(arguments, "OiOnOnO", &route, &kind, &recipes, &slice_bytes, &order, &own, &sizes);
  const Members members{from_sequence(order, [](PyObject* member) { return size_t(integer(member)); }), size_t(own)};
  return Class<Replay>::wrap(std::make_shared<HostReplay>(
      Plan{Class<Route>::get(route), Plan::Kind(kind), recipes_of(recipes), size_t(slice_bytes), members,
           from_sequence(sizes, [](PyObject* row) { return from_sequence(row, integer); })}));
}

PyMethodDef functions[] = {HVD_METHOD(bind_mpi), HVD_METHOD(await_request), HVD_METHOD(use_simd),
                           HVD_METHOD(combine),  HVD_METHOD(convert),       HVD_METHOD(host_plan), {}};

}  // namespace

void add_host(PyObject* module) {
  hvd::use_simd(true);
  Class<Window>::add<window::create>(module, "kvstore_hvd._native.Window", window::methods);
  Class<Route>::add<route::create>(module, "kvstore_hvd._native.Route", route::methods);
  require(PyModule_AddFunctions(module, functions) == 0);
}

}  // namespace hvd::py
