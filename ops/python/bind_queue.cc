// Python's view of the queue and of its transfers. kvstore_hvd/_native.pyi documents it.
#include "python/python.h"
#include "queue/transfer.h"

namespace hvd::py {
namespace {

// Valid until this thread's next call. Quotes keep the key '1' apart from the key 1.
const std::string& name_of(PyObject* space, PyObject* key) {
  thread_local std::string name;
  if (PyUnicode_Check(key)) {
    const Ref bytes(PyUnicode_AsEncodedString(key, nullptr, "backslashreplace"));
    return name.assign(view(space)).append("'").append(view(bytes)).append("'");
  }
  if (!PyIndex_Check(key)) {
    PyErr_Format(PyExc_TypeError, "A key or name must be an int or a str, not %R.", Py_TYPE(key));
    throw ErrorAlreadySet();
  }
  int overflow;
  const long number = PyLong_AsLongAndOverflow(Ref(PyNumber_Index(key)), &overflow);
  if (overflow) throw std::invalid_argument("An integer key or name must fit into 64 bits. Use a string instead.");
  return name.assign(view(space)).append(std::to_string(number));
}

namespace ticket {
PyObject* create(PyObject*, PyObject*) { throw UnsupportedTypeError("only a queue makes tickets"); }

PyObject* wait(PyObject* self, PyObject* arguments) {
  double seconds;
  parse(arguments, "d", &seconds);
  Use& use = *Class<Use>::get(self);
  if (seconds > 0 && !use.done()) refuse_in_child();
  return PyBool_FromLong(use.done() || (seconds > 0 && without_gil([&] { return use.wait(seconds); })));
}

PyObject* error(PyObject* self, PyObject*) { return to_text(Class<Use>::get(self)->error()); }

PyMethodDef methods[] = {HVD_METHOD(wait), HVD_METHOD(error), {}};
}  // namespace ticket

namespace transfer {
Transfer& of(PyObject* self) { return *Class<Transfer>::get(self); }

PyObject* create(PyObject*, PyObject* arguments) {
  PyObject* table;
  parse(arguments, "S", &table);
  return Class<Transfer>::wrap(std::make_shared<Transfer>(from_bytes<Row>(table)));
}

PyObject* table(PyObject* self, PyObject*) { return to_bytes(of(self).rows); }

PyObject* time_phases(PyObject* self, PyObject*) {
  of(self).is_timed = true;
  return none();
}

PyObject* ring(PyObject* self, PyObject*) { return PyLong_FromSize_t(of(self).ring); }

PyObject* uses(PyObject* self, PyObject*) {
  return to_list(of(self).uses, [](const auto& use) {
    return Py_BuildValue("Ldd", (long long)use->tag, use->submitted_at, use->ready_at);
  });
}

PyObject* times(PyObject* self, PyObject*) {
  const double end = of(self).finished_at;
  const Phases& phases = of(self).phases;
  return end ? Py_BuildValue("dddd", end, phases.pack, phases.reduce, phases.unpack) : none();
}

PyObject* set_outputs(PyObject* self, PyObject* arguments) {
  PyObject* sequence;
  parse(arguments, "O", &sequence);
  const std::vector<void*> addresses = from_sequence(sequence, address);
  std::vector<Row>& rows = of(self).rows;
  if (addresses.size() != rows.size()) throw std::invalid_argument("give one address for each row");
  for (size_t i = 0; i < rows.size(); ++i) rows[i].output = static_cast<char*>(addresses[i]);
  return none();
}

PyObject* finish(PyObject* self, PyObject* arguments) {
  PyObject* error = nullptr;
  parse(arguments, "|U", &error);
  const std::string message = error ? text(error) : "";
  without_gil([&] { of(self).finish(message); });
  return none();
}

PyMethodDef methods[] = {HVD_METHOD(table),       HVD_METHOD(time_phases),  HVD_METHOD(uses), HVD_METHOD(ring),
                         HVD_METHOD(set_outputs), HVD_METHOD(finish),       HVD_METHOD(times), {}};
}  // namespace transfer

namespace queue {
Queue& of(PyObject* self) { return *Class<Queue>::get(self); }

PyObject* create(PyObject*, PyObject*) {
  mark_forked_children();
  return Class<Queue>::wrap(std::make_shared<Queue>());
}

std::shared_ptr<EngineUse> use_of(PyObject* self, PyObject* operation, int priority, PyObject* inputs, PyObject* outputs) {
  const std::shared_ptr<Queue>& queue = Class<Queue>::get(self);
  if (Class<HeldArrays>::holds(inputs) && outputs == inputs) {
    return std::make_shared<EngineUse>(queue, view(operation), priority, Class<HeldArrays>::get(inputs));
  }
  Arena<64> arena;
  Handles reads(&arena), distinct_writes(&arena);
  add_handles(reads, inputs, false);
  if (outputs != inputs) add_handles(distinct_writes, outputs, true);
  const Handles& writes = outputs == inputs ? reads : distinct_writes;
  if (reads.size() != writes.size()) throw std::invalid_argument("give one output, or None, for each input");
  return std::make_shared<EngineUse>(queue, view(operation), priority, reads, writes);
}

std::shared_ptr<Use> push_arrays(PyObject* self, PyObject* arguments, bool tracked) {
  PyObject *space, *key, *operation, *number, *inputs, *outputs, *extra = Py_None, *residuals = Py_None;
  require(PyArg_UnpackTuple(arguments, "push", 6, 8, &space, &key, &operation, &number, &inputs, &outputs, &extra,
                            &residuals));
  int overflow;
  const long priority = PyLong_AsLongAndOverflow(number, &overflow);
  require(priority != -1 || !PyErr_Occurred());
  if (overflow || priority != int(priority)) {
    throw std::invalid_argument("A priority must fit into 32 bits. Use a smaller one.");
  }
  refuse_in_child();
  run_self_test();
  const auto use = use_of(self, operation, int(priority), inputs, outputs);
  prepare_gpus(*use);
  use->tracked = tracked;
  if (extra != Py_None && tracked) use->tag = integer(extra);
  else if (extra != Py_None) attach_update(*use, extra);
  if (residuals != Py_None) {
    Handles handles;
    add_handles(handles, residuals, true);
    use->attach_residuals(handles);
  }
  of(self).submit(name_of(space, key), use);
  without_gil([&] { EngineUse::push(use); });
  return use;
}

PyObject* push(PyObject* self, PyObject* arguments) {
  push_arrays(self, arguments, false);
  return none();
}

PyObject* push_tracked(PyObject* self, PyObject* arguments) {
  return Class<Use>::wrap(push_arrays(self, arguments, true));
}

PyObject* submit(PyObject* self, PyObject* arguments) {
  PyObject *space, *key, *signature, *table;
  PyObject *numbers = nullptr, *residuals = nullptr, *forecast = Py_None;
  long long event, tag;
  int in_background = 0;
  Py_ssize_t updates = 0;
  parse(arguments, "SOSSLL|pSO(On)", &space, &key, &signature, &table, &event, &tag, &in_background, &residuals, &forecast,
        &numbers, &updates);
  refuse_in_child();
  const auto use = std::make_shared<Use>();
  use->signature = view(signature);
  const std::vector<Row> rows = from_bytes<Row>(table);
  use->rows.assign(rows.begin(), rows.end());
  if (residuals) use->residuals = from_bytes<char*>(residuals);
  if (forecast != Py_None) use->forecast = Class<Forecast>::get(forecast);
  use->ready_event = event;
  use->tracked = true;
  use->tag = tag;
  use->in_background = in_background;
  const std::shared_ptr<Numbers> awaited = numbers ? Class<Numbers>::get(numbers) : nullptr;
  of(self).submit(name_of(space, key), use);
  const auto mark_ready = [queue = Class<Queue>::get(self), use](bool is_sound) {
    queue->mark_ready(*use, is_sound ? "" : "an earlier operation on its arrays failed");
  };
  if (awaited) awaited->when_awaited(size_t(updates), mark_ready);
  else mark_ready(true);
  return Class<Use>::wrap(use);
}

PyObject* take(PyObject* self, PyObject* arguments) {
  PyObject* which;
  parse(arguments, "O", &which);
  const auto name = [](PyObject* bytes) { return std::string(view(bytes)); };
  auto uses = PyBytes_Check(which) ? of(self).take(from_bytes<int32_t>(which)) : of(self).take(from_sequence(which, name));
  return Class<Transfer>::wrap(std::make_shared<Transfer>(Class<Queue>::get(self), std::move(uses)));
}

PyObject* bind(PyObject* self, PyObject* arguments) {
  PyObject* name;
  int bit;
  parse(arguments, "Si", &name, &bit);
  of(self).bind(std::string(view(name)), bit);
  return none();
}

PyObject* unbind(PyObject* self, PyObject* arguments) {
  int bit;
  parse(arguments, "i", &bit);
  of(self).unbind(bit);
  return none();
}

PyObject* misses(PyObject* self, PyObject*) {
  return to_list(of(self).misses(), [](const Miss& miss) {
    return Py_BuildValue("NNN", to_bytes(miss.name), to_bytes(miss.signature), to_text(miss.fault));
  });
}

PyObject* outstanding(PyObject* self, PyObject*) {
  return to_list(of(self).outstanding(), [](const Outstanding& use) {
    return Py_BuildValue("NNNdN", to_bytes(use.name), to_bytes(use.signature), PyBool_FromLong(use.ready), use.seconds,
                         PyBool_FromLong(use.awaited));
  });
}

PyObject* pending(PyObject* self, PyObject*) { return PyLong_FromSize_t(of(self).pending()); }
PyObject* longest_wait(PyObject* self, PyObject*) { return PyFloat_FromDouble(of(self).longest_wait()); }
PyObject* running_for(PyObject* self, PyObject*) { return PyFloat_FromDouble(of(self).running_for()); }

PyObject* await_drained(PyObject* self, PyObject* arguments) {
  double seconds;
  parse(arguments, "d", &seconds);
  refuse_in_child();
  const Queue& queue = of(self);
  const double limit = now() + seconds;
  without_gil([&] { poll_until([&] { return queue.pending() == 0 || now() >= limit; }); });
  return PyBool_FromLong(queue.pending() == 0);
}

PyObject* set_batching(PyObject* self, PyObject* arguments) {
  double cycle_seconds;
  long long threshold;
  parse(arguments, "dL", &cycle_seconds, &threshold);
  of(self).set_batching(cycle_seconds, threshold);
  return none();
}

PyObject* set_gpu_spin(PyObject* self, PyObject* arguments) {
  double seconds;
  parse(arguments, "d", &seconds);
  of(self).set_gpu_spin(seconds);
  return none();
}

PyObject* gpu_spin(PyObject* self, PyObject*) { return PyFloat_FromDouble(of(self).gpu_spin()); }

PyObject* set_idle_spin(PyObject* self, PyObject* arguments) {
  double seconds;
  parse(arguments, "d", &seconds);
  of(self).set_idle_spin(seconds);
  return none();
}

PyObject* end_step(PyObject* self, PyObject*) {
  of(self).end_step();
  return none();
}

PyObject* busy_seconds(PyObject* self, PyObject*) { return PyFloat_FromDouble(of(self).busy_seconds()); }

PyObject* waited(PyObject* self, PyObject*) { return PyFloat_FromDouble(of(self).waited()); }

PyObject* wake(PyObject* self, PyObject*) {
  of(self).wake();
  return none();
}

PyObject* close(PyObject* self, PyObject* arguments) {
  PyObject* reason;
  parse(arguments, "U", &reason);
  of(self).close(text(reason));
  return none();
}

PyMethodDef methods[] = {HVD_METHOD(push),         HVD_METHOD(push_tracked),  HVD_METHOD(submit),
                         HVD_METHOD(take),         HVD_METHOD(bind),          HVD_METHOD(unbind),
                         HVD_METHOD(misses),       HVD_METHOD(outstanding),   HVD_METHOD(pending),
                         HVD_METHOD(longest_wait), HVD_METHOD(await_drained), HVD_METHOD(set_batching),
                         HVD_METHOD(wake),         HVD_METHOD(close),         HVD_METHOD(running_for),
                         HVD_METHOD(set_gpu_spin), HVD_METHOD(gpu_spin),        HVD_METHOD(set_idle_spin),
                         HVD_METHOD(end_step),     HVD_METHOD(waited),        HVD_METHOD(busy_seconds),
                         {}};
}  // namespace queue

}  // namespace

void add_queue(PyObject* module) {
  Class<Use>::add<ticket::create>(module, "kvstore_hvd._native.Ticket", ticket::methods);
  Class<Transfer>::add<transfer::create>(module, "kvstore_hvd._native.Transfer", transfer::methods);
  Class<Queue>::add<queue::create>(module, "kvstore_hvd._native.Queue", queue::methods);
}

}  // namespace hvd::py
