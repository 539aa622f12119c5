#include "python/python.h"

PyMODINIT_FUNC PyInit__native() {
  using namespace hvd::py;
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "kvstore_hvd._native", nullptr, -1, nullptr, nullptr, nullptr,
                                nullptr, nullptr};
  try {
    Ref module(PyModule_Create(&definition));
    add_arrays(module);
    add_queue(module);
    add_host(module);
    add_rounds(module);
    add_process(module);
    add_batch_norm(module);
    add_gpu(module);
    add_dlpack(module);
    add_snapshot(module);
    return module.release();
  } catch (const ErrorAlreadySet&) {
    return nullptr;
  }
}
