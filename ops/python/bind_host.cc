// Python's view of the host loops, windows, schedules, routes and plans. kvstore_hvd/_native.pyi documents it.
#include "host/cycle.h"
#include "python/python.h"

namespace hvd::py {
namespace {

template <class Pointer>
Pointer as(unsigned long long address) {
  return reinterpret_cast<Pointer>(uintptr_t(address));
}

std::vector<Recipe> recipes_of(PyObject* sequence) {
  return from_sequence(sequence, [](PyObject* tuple) {
    long long type, wire, combiner, divisor;
    double prescale, postscale, threshold = 0;
    parse(tuple, "LLLddL|d", &type, &wire, &combiner, &prescale, &postscale, &divisor, &threshold);
    return Recipe{DType(type), DType(wire), Combiner(combiner), prescale, {postscale, divisor}, threshold};
  });
}

std::vector<Tier> tiers_of(PyObject* sequence) {
  return from_sequence(sequence, [](PyObject* tuple) {
    PyObject* peers;
    Py_ssize_t position, owners, most_peers;
    parse(tuple, "Onnn", &peers, &position, &owners, &most_peers);
    return Tier{from_sequence(peers, [](PyObject* peer) { return int(integer(peer)); }), size_t(position), size_t(owners),
                size_t(most_peers)};
  });
}

PyObject* to_python(const Schedule& schedule) {
  const auto messages = [](const std::vector<Message>& some) {
    return to_list(some, [](const Message& each) {
      return Py_BuildValue("innn", each.peer, each.parts.begin, each.parts.count, each.summands);
    });
  };
  PyObject* steps = to_list(schedule.steps, [&](const Step& step) {
    return Py_BuildValue("NN(nn)nnn", messages(step.sends), messages(step.receives), step.summed.begin, step.summed.count,
                         step.place, step.summands, step.total.value_or(0));
  });
  return Py_BuildValue("nNn(nn)", schedule.parts, steps, schedule.turn, schedule.own.begin, schedule.own.count);
}

PyObject* sum_schedule(PyObject*, PyObject* arguments) {
  PyObject* sequence;
  Py_ssize_t first, all, bytes;
  int shares;
  parse(arguments, "O(nn)np", &sequence, &first, &all, &bytes, &shares);
  const std::vector<Tier> tiers = tiers_of(sequence);
  const Summands summands{size_t(first), size_t(all)};
  if (shares) return to_python(sharing_schedule(tiers, summands));
  return to_python(allreduce_schedule(tiers, summands, halving_levels(tiers, bytes)));
}

PyObject* broadcast_schedule(PyObject*, PyObject* arguments) {
  PyObject* sequence;
  Py_ssize_t root, bytes;
  parse(arguments, "Onn", &sequence, &root, &bytes);
  const std::vector<Tier> tiers = tiers_of(sequence);
  return to_python(hvd::broadcast_schedule(tiers.back(), root, halving_levels(tiers, bytes) > 0));
}

PyObject* owners_of_parts(PyObject*, PyObject* arguments) {
  Py_ssize_t size;
  parse(arguments, "n", &size);
  return to_list(hvd::owners_of_parts(size), PyLong_FromSize_t);
}

PyObject* bind_mpi(PyObject*, PyObject* arguments) {
  unsigned long long isend, issend, irecv, test, byte;
  parse(arguments, "KKKKK", &isend, &issend, &irecv, &test, &byte);
  mpi::Library& library = mpi::library;
  library = {as<decltype(library.isend)>(isend), as<decltype(library.issend)>(issend), as<decltype(library.irecv)>(irecv),
             as<decltype(library.test)>(test), byte};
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

namespace pipeline {
PyObject* create(PyObject*, PyObject*) { return Class<Pipeline>::wrap(std::make_shared<Pipeline>()); }

PyMethodDef methods[] = {{}};
}  // namespace pipeline

Root root_of(PyObject* tuple) {
  Py_ssize_t position;
  int is_own, is_here;
  parse(tuple, "npp", &position, &is_own, &is_here);
  return {size_t(position), is_own != 0, is_here != 0};
}

namespace route {
PyObject* create(PyObject*, PyObject* arguments) {
  PyObject *pipeline, *comm, *tiers, *windows;
  int tag;
  Py_ssize_t message_bytes, piece_bytes, first, all, owners;
  parse(arguments, "O(O!in)On(nn)On", &pipeline, &PyLong_Type, &comm, &tag, &message_bytes, &tiers, &piece_bytes,
        &first, &all, &windows, &owners);
  const Link link{mpi::Handle(PyLong_AsUnsignedLongLongMask(comm)), tag, size_t(message_bytes)};
  const Summands summands{size_t(first), size_t(all)};
  return Class<Route>::wrap(std::make_shared<Route>(
      Route::Network{Class<Pipeline>::get(pipeline), link, tiers_of(tiers), size_t(piece_bytes), summands},
      Route::Host{from_sequence(windows, [](PyObject* window) { return Class<Window>::get(window); }), size_t(owners)}));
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

PyObject* broadcast(PyObject* self, PyObject* arguments) {
  PyObject *transfer, *root;
  parse(arguments, "OO", &transfer, &root);
  const std::unique_ptr<Flow> flow = broadcast_flow(*Class<Transfer>::get(transfer), root_of(root));
  without_gil([&] {
    Phases phases;
    Class<Route>::get(self)->run(*flow, {0, flow->count}, phases);
  });
  return none();
}

PyMethodDef methods[] = {HVD_METHOD(allreduce), HVD_METHOD(broadcast), {}};
}  // namespace route

PyObject* host_plan(PyObject*, PyObject* arguments) {
  PyObject *route, *recipes, *order, *sizes, *root;
  int kind;
  Py_ssize_t slice_bytes, own;
  parse(arguments, "OiOnOnOO", &route, &kind, &recipes, &slice_bytes, &order, &own, &sizes, &root);
  const Members members{from_sequence(order, [](PyObject* member) { return size_t(integer(member)); }), size_t(own)};
  return Class<Replay>::wrap(std::make_shared<HostReplay>(
      Plan{Class<Route>::get(route), Plan::Kind(kind), recipes_of(recipes), size_t(slice_bytes), members,
           from_sequence(sizes, [](PyObject* row) { return from_sequence(row, integer); }), root_of(root)}));
}

PyMethodDef functions[] = {HVD_METHOD(bind_mpi),     HVD_METHOD(await_request),      HVD_METHOD(use_simd),
                           HVD_METHOD(combine),      HVD_METHOD(convert),            HVD_METHOD(host_plan),
                           HVD_METHOD(sum_schedule), HVD_METHOD(broadcast_schedule), HVD_METHOD(owners_of_parts),
                           {}};

}  // namespace

void add_host(PyObject* module) {
  hvd::use_simd(true);
  Class<Window>::add<window::create>(module, "kvstore_hvd._native.Window", window::methods);
  Class<Pipeline>::add<pipeline::create>(module, "kvstore_hvd._native.Pipeline", pipeline::methods);
  Class<Route>::add<route::create>(module, "kvstore_hvd._native.Route", route::methods);
  require(PyModule_AddFunctions(module, functions) == 0);
}

}  // namespace hvd::py
