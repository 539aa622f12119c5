#include "gpu/device.h"

namespace hvd::gpu {
namespace {
constexpr int kNotReady = 600, kWouldJoinCapture = 906;  // the driver's statuses
constexpr unsigned kPortable = 1;
constexpr size_t kSmallestPinned = 16 * 1024;
}  // namespace

Event::Event(std::shared_ptr<Device> on, void* stream, Kind kind) : device(std::move(on)), kind_(kind) {
  const Driver& driver = device->driver;
  if (!(handle = device->events_.take(kind))) driver.check(driver.create_event(&handle, kind));
  driver.check(driver.record_event(handle, stream));
}

// A stream that was told to wait for it keeps to that recording, whatever is recorded next.
Event::~Event() { device->events_.give(kind_, handle); }

bool Event::has_happened() const {
  const int status = device->driver.query_event(handle);
  if (status != kNotReady) device->driver.check(status);
  return status == 0;
}

void Event::wait() const { device->driver.check(device->driver.synchronize_event(handle)); }

void Event::hold_up(void* stream) const { device->driver.check(device->driver.wait_event(stream, handle, 0)); }

double Event::seconds_since(const Event& earlier) const {
  float milliseconds;
  device->driver.check(device->driver.milliseconds_between(&milliseconds, earlier.handle, handle));
  return milliseconds / 1000.0;
}

Pinned::Pinned(std::shared_ptr<Device> device, size_t bytes) : device_(std::move(device)), capacity_(kSmallestPinned) {
  while (capacity_ < bytes) capacity_ *= 2;
  const Driver& driver = device_->driver;
  if (!(data = device_->pinned_.take(capacity_))) driver.check(driver.allocate_pinned(&data, capacity_, kPortable));
}

Pinned::~Pinned() { device_->pinned_.give(capacity_, data); }

bool Device::is_capturing(void* stream) const {
  int state = 0;
  const int status = driver.is_capturing(stream, &state);
  if (status != kWouldJoinCapture) driver.check(status);
  return status || state;
}

void Device::trim() {
  const CurrentContext current = use();
  for (const auto& [capacity, blocks] : pinned_.take_all()) {
    for (char* block : blocks) driver.check(driver.free_pinned(block));
  }
}

}  // namespace hvd::gpu
