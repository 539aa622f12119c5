// Python's view of the rounds, and of the plans that they replay. kvstore_hvd/_native.pyi documents it.
#include "host/poll.h"
#include "python/python.h"

namespace hvd::py {
namespace {

PyObject* fuse(PyObject*, PyObject* arguments) {
  PyObject* traits;
  long long threshold;
  parse(arguments, "SL", &traits, &threshold);
  return to_list(hvd::fuse(from_bytes<Traits>(traits), threshold), [](const auto& batch) { return to_bytes(batch); });
}

// Plans are dropped only by calls from Python, which hold the GIL.
PyObject* poll_plan(PyObject*, PyObject* arguments) {
  PyObject *route, *function;
  parse(arguments, "OO", &route, &function);
  Py_INCREF(function);
  const auto conclude = [held = std::make_shared<Ref>(function)](const auto& transfer, const std::vector<double>& sums) {
    const WithGil gil;
    const Ref done(PyObject_CallFunction(*held, "NN", Class<Transfer>::wrap(transfer), to_bytes(sums)));
  };
  return Class<Replay>::wrap(std::make_shared<PollReplay>(Class<Route>::get(route), conclude));
}

namespace forecast {
Forecast& of(PyObject* self) { return *Class<Forecast>::get(self); }

PyObject* create(PyObject*, PyObject* arguments) {
  PyObject *terms, *sums, *numbers, *values;
  parse(arguments, "SSOS", &terms, &sums, &numbers, &values);
  return Class<Forecast>::wrap(std::make_shared<Forecast>(from_bytes<double>(terms), from_bytes<double>(sums),
                                                          Class<Numbers>::get(numbers), from_bytes<double>(values)));
}

PyObject* withdraw(PyObject* self, PyObject*) { return PyBool_FromLong(of(self).withdraw()); }

PyMethodDef methods[] = {HVD_METHOD(withdraw), {}};
}  // namespace forecast

PyObject* drop_fulfilled(PyObject*, PyObject* arguments) {
  PyObject *foreseen, *phase, *counts;
  parse(arguments, "O!|OO", &PyDict_Type, &foreseen, &phase, &counts);
  if (PyDict_Size(foreseen) == 0) return none();
  const Ref items(PyDict_Items(foreseen));  // it keeps them until the dict is done with
  for (Py_ssize_t i = 0; i < PyList_Size(items); ++i) {
    PyObject *tag, *expected, *reply;
    parse(PyList_GetItem(items, i), "O(OO)", &tag, &expected, &reply);
    if (forecast::of(expected).has_come_true()) require(PyDict_DelItem(foreseen, tag) == 0);
  }
  return none();
}

namespace replay {
PyObject* create(PyObject*, PyObject*) { throw UnsupportedTypeError("only a back end's functions make replays"); }

PyMethodDef methods[] = {{}};
}  // namespace replay

namespace replays {
Replays& of(PyObject* self) { return *Class<Replays>::get(self); }

PyObject* create(PyObject*, PyObject*) { return Class<Replays>::wrap(std::make_shared<Replays>()); }

PyObject* remember(PyObject* self, PyObject* arguments) {
  PyObject *bits, *traits, *replay;
  parse(arguments, "SSO", &bits, &traits, &replay);
  of(self).remember(from_bytes<int32_t>(bits), from_bytes<Traits>(traits), Class<Replay>::get(replay));
  return none();
}

PyObject* reset(PyObject* self, PyObject* arguments) {
  long long threshold;
  parse(arguments, "L", &threshold);
  of(self).reset(threshold);
  return none();
}

PyObject* enable(PyObject* self, PyObject* arguments) {
  int enabled;
  parse(arguments, "p", &enabled);
  of(self).enabled = enabled;
  return none();
}

PyObject* take_last_uses(PyObject* self, PyObject*) { return to_bytes(of(self).take_last_uses()); }

PyObject* totals(PyObject* self, PyObject*) {
  const Replays::Totals totals = of(self).totals();
  return Py_BuildValue("nnnn", Py_ssize_t(totals.batches), Py_ssize_t(totals.polls), Py_ssize_t(totals.entries),
                       Py_ssize_t(totals.bytes));
}

PyObject* recent(PyObject* self, PyObject*) {
  return to_list(of(self).recent(), [](const Replays::Ran& ran) {
    return Py_BuildValue("inn", ran.first_bit, Py_ssize_t(ran.entries), Py_ssize_t(ran.bytes));
  });
}

PyMethodDef methods[] = {HVD_METHOD(remember), HVD_METHOD(reset),  HVD_METHOD(enable), HVD_METHOD(take_last_uses),
                         HVD_METHOD(totals),   HVD_METHOD(recent), {}};
}  // namespace replays

namespace cycle {
Cycle& of(PyObject* self) { return *Class<Cycle>::get(self); }

PyObject* create(PyObject*, PyObject* arguments) {
  PyObject *queue, *replays, *pipeline, *route;
  parse(arguments, "OOOO", &queue, &replays, &pipeline, &route);
  return Class<Cycle>::wrap(std::make_shared<Cycle>(Class<Queue>::get(queue), Class<Replays>::get(replays),
                                                    Class<Pipeline>::get(pipeline),
                                                    route == Py_None ? nullptr : Class<Route>::get(route)));
}

PyObject* start(PyObject* self, PyObject* arguments) {
  PyObject *replay, *object;
  long long priority, bytes;
  parse(arguments, "OOLL", &replay, &object, &priority, &bytes);
  const std::shared_ptr<Transfer>& transfer = Class<Transfer>::get(object);
  transfer->priority = priority;
  transfer->batch_bytes = bytes;
  Replay& plan = *Class<Replay>::get(replay);
  const auto start = [&] { plan.start(of(self), transfer); };
  plan.may_wait() ? without_gil(start) : start();
  return none();
}

PyObject* drain(PyObject* self, PyObject*) {
  without_gil([&] { of(self).drain(); });
  return none();
}

PyObject* flush(PyObject* self, PyObject*) {
  if (of(self).has_deferred()) without_gil([&] { of(self).flush(); });
  return none();
}

Cycle::Words joined(PyObject* header, PyObject* standing) {
  Cycle::Words offer = from_bytes<uint64_t>(header);
  const Cycle::Words bits = from_bytes<uint64_t>(standing);
  offer.insert(offer.end(), bits.begin(), bits.end());
  return offer;
}

PyObject* advance(PyObject* self, PyObject* arguments) {
  PyObject *header, *standing;
  double patience;
  int must_attend_rounds;
  parse(arguments, "SSdp", &header, &standing, &patience, &must_attend_rounds);
  Cycle::Words offer = joined(header, standing);
  const size_t header_words = view(header).size() / sizeof(uint64_t);
  const auto agreed =
      without_gil([&] { return of(self).advance(offer, header_words, patience, must_attend_rounds); });
  return agreed ? to_bytes(*agreed) : none();
}

PyObject* round(PyObject* self, PyObject* arguments) {
  PyObject *header, *standing;
  parse(arguments, "SS", &header, &standing);
  Cycle::Words offer = joined(header, standing);
  const size_t header_words = view(header).size() / sizeof(uint64_t);
  return to_bytes(without_gil([&] { return of(self).round(std::move(offer), header_words); }));
}

PyObject* lateness(PyObject* self, PyObject*) {
  const Cycle::Lateness late = of(self).lateness();
  return Py_BuildValue("dKdd", late.earlier, (unsigned long long)late.rounds, late.spent, late.waited);
}

PyMethodDef methods[] = {HVD_METHOD(start), HVD_METHOD(flush),    HVD_METHOD(advance),
                         HVD_METHOD(round), HVD_METHOD(lateness), HVD_METHOD(drain), {}};
}  // namespace cycle

PyMethodDef functions[] = {HVD_METHOD(fuse), HVD_METHOD(poll_plan), HVD_METHOD(drop_fulfilled), {}};

}  // namespace

void add_rounds(PyObject* module) {
  Class<Replay>::add<replay::create>(module, "kvstore_hvd._native.Replay", replay::methods);
  Class<Forecast>::add<forecast::create>(module, "kvstore_hvd._native.Forecast", forecast::methods);
  Class<Replays>::add<replays::create>(module, "kvstore_hvd._native.Replays", replays::methods);
  Class<Cycle>::add<cycle::create>(module, "kvstore_hvd._native.Cycle", cycle::methods);
  require(PyModule_AddFunctions(module, functions) == 0);
}

}  // namespace hvd::py
